"""What every other package uses: errors, text, arrays and descriptions of values.

Start with `errors`, and with `arrays` for what users may feed.
"""
