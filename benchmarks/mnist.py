"""Trains a recipe on MNIST, and prints its answers on the test images at every threshold, in percent.

python benchmarks/mnist.py FOLDER [models/mnist-rmaggnet.toml]
"""

import argparse
import sys
import time
from pathlib import Path

import numpy as np

import edcap_dist as ed
from edcap_dist.files.recipes import build_estimator

PAPER_RECIPE = Path(__file__).parents[1] / "models" / "mnist-rmaggnet.toml"


def main(folder, recipe):
    model = build_estimator(recipe)
    train, (images, labels) = ed.load_images(folder, split="train"), ed.load_images(folder, split="test")
    start = time.perf_counter()
    model.fit(*train)
    kept = [member.epoch for member in model.members_]
    print(f"{model}\nfitted in {time.perf_counter() - start:.0f} s; best epochs {min(kept)} to {max(kept)}")
    shares = model.sweep(images, labels)
    noise = np.random.default_rng(0).random(images.shape, np.float32)
    shares["noise accepted"] = model.sweep(noise)["incorrect"]
    print((100 * shares).to_string(float_format="{:.2f}".format))
    met = ((shares["correct"] >= 0.98) & (shares["incorrect"] < 0.005)).any()
    print(f"98% correct with under 0.5% incorrect: {'met' if met else 'missed'}")
    return 0 if met else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", help="MNIST's IDX files")
    parser.add_argument("recipe", nargs="?", default=PAPER_RECIPE)
    sys.exit(main(**vars(parser.parse_args())))
