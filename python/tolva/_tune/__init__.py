"""Making a model faster or smaller: `tune`, and its narrow uses `tune_precision` and `quantize`.

Start with `tune`, which reads like the method. The rest is in four groups.

- What there is to choose: `layers` divides a model, `forms` lists what a layer can become, and `candidates`
  builds a model from a choice.
- What a choice is worth: `judge` measures its error, `timing` its time, and `surveys` both for whole plans.
  `blame` finds the layers that cause the error, `search` trades error for cost, and `tuner` drives them.
- Rewriting a graph with what samples show: `products` finds the nodes with weights, `calibration` observes
  their inputs, `smoothing` evens those out, `placement` decides which become bytes, and `rewriting` makes
  them so, with weights from `compensation`.
- The results: `tuned`, `tuning` and `quantization_report`.
"""
