"""Evaluation metrics from ranks with uneven and empty batches, with no padding and no masks.

python examples/metrics.py
"""

import numpy as np
import torch
from sklearn import metrics
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression

import collectives

SHARES = [500, 0, 296, 1]  # each rank's number of test images


def predictions():
    """A classifier's probabilities for the images that it was not trained on, and their labels."""
    images, labels = load_digits(return_X_y=True)
    model = LogisticRegression(max_iter=1000).fit(images[:1000] / 16, labels[:1000])
    return model.predict_proba(images[1000:] / 16), labels[1000:]


def evaluate(world, probabilities, labels):
    """The metrics of all ranks' rows. On a rank with none, each mean is NaN, and has weight 0."""
    guesses = probabilities.argmax(1)
    losses = -probabilities[torch.arange(len(labels)), labels].log()
    means = {"accuracy": (guesses == labels).double().mean(), "log loss": losses.mean()}
    means = world.all_reduce(means, "mean", weight=len(labels))

    counts = torch.bincount(10 * labels + guesses, minlength=100).view(10, 10)
    totals = world.all_reduce({"images": len(labels), "confusion": counts})

    # No average of the ranks' own areas gives this one, so it takes every row.
    all_labels, all_probabilities = world.all_gather((labels, probabilities))
    area = metrics.roc_auc_score(all_labels, all_probabilities, multi_class="ovr")
    return {**means, **totals, "ROC area": area}


def on_ranks(probabilities, labels, shares, transport="threads"):
    def run(world):
        rows = (torch.tensor(probabilities), torch.tensor(labels)) if world.is_main else None
        return evaluate(world, *world.scatter(rows, sizes=shares, device="torch:cpu"))

    return collectives.launch(run, len(shares), transport)


def in_one_process(probabilities, labels):
    guesses = probabilities.argmax(1)
    return {
        "accuracy": metrics.accuracy_score(labels, guesses),
        "log loss": metrics.log_loss(labels, probabilities),
        "images": len(labels),
        "confusion": metrics.confusion_matrix(labels, guesses),
        "ROC area": metrics.roc_auc_score(labels, probabilities, multi_class="ovr"),
    }


def main():
    rows = predictions()
    together, alone = on_ranks(*rows, SHARES)[0], in_one_process(*rows)
    print(f"ranks with {SHARES} images\n{'':10} {'together':>14} {'one process':>14}")
    for name in "images", "accuracy", "log loss", "ROC area":
        print(f"{name:10} {together[name]:14.12g} {alone[name]:14.12g}")
    print("equal confusion matrices:", np.array_equal(together["confusion"], alone["confusion"]))


if __name__ == "__main__":
    main()
