"""Trains the demo's classifier, and writes it with a few held-out samples into the package.

`make demo-model` runs this. The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits"
(E. Alpaydin and C. Kaynak, UCI Machine Learning Repository).
"""

import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

from benchmarks.models.cache import REPOSITORY

DATA = REPOSITORY / "python" / "tolva" / "data"
EPOCHS = 20
BATCH = 64
INK_LEVELS = 16


class Digits(nn.Module):
    """Small, but with a residual connection, so that the plan has fusions to show."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16))
        self.block = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16))
        self.widen = nn.Sequential(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32))
        self.pool = nn.MaxPool2d(2)
        self.head = nn.Linear(32 * 4 * 4, 10)

    def scores(self, image):
        features = self.stem(image).relu()
        features = (features + self.block(features)).relu()
        return self.head(self.widen(self.pool(features)).relu().flatten(1))

    def forward(self, image):
        return self.scores(image).softmax(1)


def train(images: torch.Tensor, labels: torch.Tensor) -> Digits:
    model = Digits()
    optimiser = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, EPOCHS)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(images)).split(BATCH):
            optimiser.zero_grad()
            nn.functional.cross_entropy(model.scores(images[batch]), labels[batch]).backward()
            optimiser.step()
        schedule.step()
    return model.eval()


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)  # The order of sums, and so the weights, would depend on it.
    digits = load_digits()
    images = (digits.images[:, None] / INK_LEVELS).astype(np.float32)
    seen, unseen, seen_labels, unseen_labels = train_test_split(images, digits.target, random_state=0)
    model = train(torch.from_numpy(seen), torch.from_numpy(seen_labels))
    answers = model(torch.from_numpy(unseen)).argmax(1).numpy()
    print(f"{(answers == unseen_labels).sum()} of {len(unseen)} held-out digits are right")

    DATA.mkdir(exist_ok=True)
    _, firsts = np.unique(unseen_labels, return_index=True)
    np.savez_compressed(DATA / "digits.npz", images=unseen[firsts], labels=unseen_labels[firsts])
    torch.onnx.export(
        model,
        (torch.from_numpy(unseen[:1]),),
        DATA / "digits.onnx",
        input_names=["image"],
        output_names=["probabilities"],
        dynamic_axes={"image": {0: "batch"}, "probabilities": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )


if __name__ == "__main__":
    main()
