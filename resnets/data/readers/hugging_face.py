"""Downloads CIFAR from the University of Toronto's repositories on Hugging Face."""

import os
import tempfile
from pathlib import Path
from time import sleep

from huggingface_hub import constants, hf_hub_download

from resnets import console
from resnets.data.catalog import DatasetInfo
from resnets.data.examples import Examples, Splits, check_splits, is_valid_download
from resnets.data.readers import parquet
from resnets.errors import DataError

_SUBSETS = {"cifar10": "plain_text", "cifar100": "cifar100"}
RETRY_DELAYS_SECONDS = (1, 4)


def download_cifar(info: DatasetInfo) -> Splits:
    repository = f"uoft-cs/{info.name}"
    console.log_info(f"Downloading {repository} from Hugging Face")
    try:
        splits = {name: _download_with_retries(repository, name, info) for name in info.sizes}
        check_splits(splits, info, repository)
        if not is_valid_download(splits, info):
            raise ValueError(f"it does not contain the official {info.name}")
    except Exception as error:  # The HTTP client has no common exception type.
        raise DataError(
            f"Cannot download {repository} ({error.__cause__ or error}).\nIf you have the data, "
            "pass --config.data.dir=PATH: the official binary or Python directory or archive, its "
            "parent, the parquet files or a TFDS directory.\nTo train with no download, use "
            "--config=quickstart."
        ) from None
    return splits


def _download_with_retries(repository: str, split: str, info: DatasetInfo) -> Examples:
    for delay in () if constants.HF_HUB_OFFLINE else RETRY_DELAYS_SECONDS:
        try:
            return _download_split(repository, split, info)
        except Exception as error:
            cause = str(error.__cause__ or error).partition("\n")[0]
            console.log_warning(f"The download failed ({cause}). Retrying in {delay} s.")
            sleep(delay)
    return _download_split(repository, split, info)


def _download_split(repository: str, split: str, info: DatasetInfo) -> Examples:
    with tempfile.TemporaryDirectory() as directory:
        path = hf_hub_download(
            repository,
            f"{_SUBSETS[info.name]}/{split}-00000-of-00001.parquet",
            repo_type="dataset",
            local_dir=directory,
            force_download=True,  # Without a network, the client's own retries would take long.
            token=False,
            endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None,
        )
        return parquet.read_examples([Path(path)])
