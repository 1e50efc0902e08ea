"""The PyTorch side of interoperability.rs. Each command prints JSON or writes files."""

import json
import sys
from collections import OrderedDict
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer


def print_logits(directory: str, token_ids: str) -> None:
    model, report = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    with torch.no_grad():
        print(json.dumps(model(torch.tensor([json.loads(token_ids)])).logits.flatten().tolist()))


def print_loss(rows_path: str, directory: str, adapter_directory: str = "") -> None:
    """Print the mean loss of the rows of `retort render sft`."""
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    if adapter_directory:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, adapter_directory)
    losses = []
    for row in map(json.loads, Path(rows_path).read_text().splitlines()):
        ids, mask = torch.tensor(row["input_ids"]), torch.tensor(row["loss_mask"], dtype=torch.bool)
        logits = model(ids[None]).logits[0]
        losses.append(torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="none")[mask[1:]])
    print(torch.cat(losses).mean().item())


def print_prompt_ids(directory: str, messages: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(directory)
    print(tokenizer.apply_chat_template(json.loads(messages), add_generation_prompt=True)["input_ids"])


def compare_pth(pth_path: str, safetensors_path: str) -> None:
    expected = load_file(safetensors_path)
    for mmap in (False, True):
        actual = torch.load(pth_path, weights_only=True, mmap=mmap)
        assert actual.pop("lm_head.weight").data_ptr() == actual["model.embed_tokens.weight"].data_ptr()
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def write_resume_file(safetensors_path: str, pth_path: str) -> None:
    """Nest the weights beside an optimizer's state, with wrapper prefixes and column-major matrices."""
    tensors = load_file(safetensors_path)
    weights = OrderedDict((f"module._orig_mod.{name}", value.t().contiguous().t()) for name, value in tensors.items())
    parameter = torch.nn.Parameter(torch.ones(3))
    parameter.grad = torch.ones(3)
    optimizer = torch.optim.AdamW([parameter])
    optimizer.step()
    state = {"optimizer": optimizer.state_dict(), "random_state": torch.get_rng_state(), "step": 3, "wandb_id": None}
    torch.save({"model": weights, **state}, pth_path)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
