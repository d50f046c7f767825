"""With real weights from the Hugging Face Hub."""

import os

import huggingface_hub
import pytest
import timm
import torch
import torch.nn.functional as F

from tests.model.checks import fusions
from tests.model.test_architectures import check


def fetch(repository):
    try:
        huggingface_hub.hf_hub_download(repository, "model.safetensors")
    except huggingface_hub.errors.LocalEntryNotFoundError:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"{repository} is not cached, and the Hub cannot be reached")
    return repository


def test_resnet50():
    model = timm.create_model(f"hf_hub:{fetch('timm/resnet50.a1_in1k')}", pretrained=True).eval()
    x = F.interpolate(torch.randn(2, 3, 16, 16), size=160, mode="bicubic")
    fused = check(model, lambda m: (m(x), m.forward_features(x)), 2 * 53)
    # The stages have graphs of their own, for the calls that `forward_features` makes.
    assert len(fusions(fused)) == 53 + 52
    assert sum(line.endswith(" + residual + relu") for line in fusions(fused)) == 2 * 16


def test_whisper():
    from transformers import WhisperForConditionalGeneration

    model = WhisperForConditionalGeneration.from_pretrained(fetch("openai/whisper-tiny"))
    features, tokens = torch.randn(1, 80, 3000) / 2, torch.tensor([[50258, 50259, 50359]])

    def outputs(whisper):
        result = whisper(features, decoder_input_ids=tokens)
        return result.logits, result.encoder_last_hidden_state

    check(model, outputs, 2)
