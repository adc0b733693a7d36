"""Batch inference on Ray Data, on a running cluster that --address or RAY_ADDRESS names.

    pip install 'ray[data]' timm
    python examples/ray_data.py FOLDER_OF_IMAGES --address HOST:PORT

The model is exported and compiled once. Each worker unpickles it, and packs it for its own CPU.

This never starts a cluster. As one starts, Ray 2.61 asks the clouds' metadata addresses where it
runs, even with usage statistics and the dashboard off, and it has no switch for that.
"""

import argparse
import os
from collections.abc import Callable
from typing import Any

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")

import ray
import timm
import torch
from numpy.typing import NDArray

import lanewise

Batch = dict[str, NDArray[Any]]


class Classifier:
    def __init__(self, model: Callable[[torch.Tensor], torch.Tensor]) -> None:
        self.model = model

    def __call__(self, batch: Batch) -> Batch:
        scores = self.model(torch.tensor(batch["image"]))
        return {"path": batch["path"], "label": scores.argmax(1).numpy()}


class FromPixels(torch.nn.Module):
    """Takes images as they are decoded: bytes, with the channels last."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network
        self.mean = torch.tensor(network.pretrained_cfg["mean"])
        self.deviation = torch.tensor(network.pretrained_cfg["std"])

    def forward(self, pixels: torch.Tensor) -> Any:
        return self.network(((pixels / 255 - self.mean) / self.deviation).permute(0, 3, 1, 2))


def main() -> None:
    parser = argparse.ArgumentParser(description="Classify a folder of images.")
    parser.add_argument("images")
    parser.add_argument("--model", default="resnet50.a1_in1k", help="a timm model's name")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--threads", type=int, default=1, help="for each worker")
    parser.add_argument(
        "--address", default=os.environ.get("RAY_ADDRESS"), help="the cluster's, or auto"
    )
    arguments = parser.parse_args()
    # Ray takes "local" as an order to start a cluster, and lets RAY_ADDRESS override "auto".
    if arguments.address in (None, "", "local"):
        parser.error(
            "name a running cluster with --address or RAY_ADDRESS. This example starts none, "
            "because Ray would then probe the clouds' metadata addresses."
        )
    os.environ["RAY_ADDRESS"] = arguments.address
    ray.init(address=arguments.address)

    network = timm.create_model(arguments.model, pretrained=True)
    size = network.pretrained_cfg["input_size"][1:]
    example = torch.zeros(2, *size, 3, dtype=torch.uint8)
    shapes = ({0: torch.export.Dim("batch")},)
    exported = torch.export.export(FromPixels(network).eval(), (example,), dynamic_shapes=shapes)
    model = lanewise.compile(exported, threads=arguments.threads)

    images = ray.data.read_images(arguments.images, size=size, mode="RGB", include_paths=True)
    labels = images.map_batches(
        Classifier,
        fn_constructor_args=(model,),
        batch_size=16,
        num_cpus=arguments.threads,
        compute=ray.data.ActorPoolStrategy(size=arguments.workers),
    )
    for row in labels.iter_rows():
        print(row["path"], row["label"])


if __name__ == "__main__":
    main()
