"""Downloads `hf:OWNER/NAME` into Hugging Face's cache: settings, tokenizer and safetensors only."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.errors import HTTPError  # type: ignore[attr-defined]  # of its HTTP client

from tinygen.config.loading import HUB_PREFIX
from tinygen.errors import TinygenError, UsageError
from tinygen.storage import model_folder
from tinygen.storage.model_config import CONFIG_FILE, read_shape

log = logging.getLogger(__name__)


def download(name: str) -> Path:
    """The folder of its latest revision, or with no network, of the one last downloaded."""
    repository = name.removeprefix(HUB_PREFIX)
    with _explaining_failure(name):
        get = partial(hub.hf_hub_download, repository, local_files_only=not _is_served(repository))
        folder = Path(get(CONFIG_FILE)).parent
        shape = read_shape(folder)  # refuse a model that we cannot run before its weights arrive

        def fetch(file: str) -> None:
            # The cache also remembers which files a revision lacks.
            if hub.try_to_load_from_cache(repository, file, revision=folder.name) is None:
                with suppress(errors.RemoteEntryNotFoundError):  # its reader knows what to say
                    get(file, revision=folder.name)

        fetch(model_folder.TOKENIZER_FILE)
        fetch(model_folder.TOKENIZER_CONFIG_FILE)
        fetch(model_folder.GENERATION_FILE)
        if not any(folder.glob("*.safetensors")):
            log.info(f"Downloading {name}, which has {shape.parameters:,} parameters.")
        fetch(model_folder.WEIGHTS_FILE)
        if not (folder / model_folder.WEIGHTS_FILE).exists():
            fetch(model_folder.INDEX_FILE)
        for shard in model_folder.weight_files(folder):
            fetch(shard)
    return folder


def _is_served(repository: str) -> bool:
    """Asks once. With no network, a download would retry for half a minute before it gave up."""
    is_cached = isinstance(hub.try_to_load_from_cache(repository, CONFIG_FILE), str)
    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, CONFIG_FILE))
    except (HTTPError, errors.OfflineModeIsEnabled):
        if not is_cached:
            raise
        return False
    return True


@contextmanager
def _explaining_failure(name: str) -> Iterator[None]:
    try:
        yield
    except errors.HFValidationError:
        raise UsageError(
            f"{name} is not a model's name. Write hf:OWNER/NAME, as in hf:openai-community/gpt2."
        ) from None
    except errors.RemoteEntryNotFoundError:
        raise TinygenError(
            f"{name} has no {CONFIG_FILE}, so it is not a model that tinygen can run. "
            "Try hf:openai-community/gpt2."
        ) from None
    except (HTTPError, errors.OfflineModeIsEnabled, errors.LocalEntryNotFoundError) as error:
        for cause in (error, error.__cause__):  # a download wraps some refusals
            if isinstance(cause, errors.HfHubHTTPError):
                raise TinygenError(_refusal(name, cause.response.status_code)) from None
        raise TinygenError(
            f"Could not reach the Hugging Face Hub, and {name} is not wholly in its local cache. "
            "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, or give a folder that holds the "
            "model."
        ) from None


def _refusal(name: str, status: int) -> str:
    advice = "Try again later."
    if status in (401, 403, 404):
        advice = (
            "Check the name. For a private or gated model, get access on its page and run "
            "`hf auth login`. Behind a proxy or mirror, check that it allows this model."
        )
    return f"The Hugging Face Hub refused to send {name} (HTTP {status}). {advice}"
