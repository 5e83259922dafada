"""Puts models in the Hugging Face cache, so that what follows needs no network: python tests/download.py NAME...

Files are fetched one by one, as transformers does it: `snapshot_download` needs a listing that some mirrors lack.
"""

import sys
from concurrent.futures import ThreadPoolExecutor

from huggingface_hub import hf_hub_download, model_info

WANTED = {
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "merges.txt",
    "model.safetensors",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
}


def download(model):
    for file in model_info(model).siblings:
        if file.rfilename in WANTED:
            hf_hub_download(model, file.rfilename)


if __name__ == "__main__":
    with ThreadPoolExecutor() as pool:
        list(pool.map(download, sys.argv[1:]))
