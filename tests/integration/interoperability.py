"""The PyTorch side of interoperability.rs. Each command prints JSON or writes files."""

import json
import sys
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer


def select_model_class(model_type: str) -> Any:
    return AutoModelForImageTextToText if model_type == "qwen3_5" else AutoModelForCausalLM


def compute_logits(directory: str, token_ids: str) -> list[float]:
    model_class = select_model_class(AutoConfig.from_pretrained(directory).model_type)
    model, report = model_class.from_pretrained(directory, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values()), report
    with torch.no_grad():
        logits: list[float] = model(torch.tensor([json.loads(token_ids)])).logits.flatten().tolist()
    return logits


def print_logits(directory: str, token_ids: str) -> None:
    print(json.dumps(compute_logits(directory, token_ids)))


def print_all_logits(directories: str, token_ids: str) -> None:
    print(json.dumps({directory: compute_logits(directory, token_ids) for directory in json.loads(directories)}))


def write_zoo_models() -> None:
    """Save a tiny random model of each type in a directory of that name, and print the names."""
    sizes = {"vocab_size": 264, "hidden_size": 32, "num_hidden_layers": 4}
    qwen = sizes | {
        "intermediate_size": 48,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 8,
    }
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    configs: dict[str, dict[str, Any]] = {
        "qwen3_5_text": qwen | {"attention_bias": True},
        "qwen3_5": {
            "text_config": qwen | {"rope_parameters": rope},
            "vision_config": vision | {"patch_size": 2},
            "tie_word_embeddings": True,
        },
        "mamba": sizes,
        "mamba2": sizes | {"num_heads": 4, "head_dim": 16, "n_groups": 2, "state_size": 8},
        "rwkv": sizes,
    }
    torch.manual_seed(0)
    for model_type, keys in configs.items():
        model = select_model_class(model_type).from_config(AutoConfig.for_model(model_type, **keys))
        for parameter in model.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        model.save_pretrained(model_type)
        print(model_type)


def compute_loss(model: Any, rows_path: str) -> torch.Tensor:
    """Return the mean loss of the rows of `retort render sft`."""
    losses = []
    for row in map(json.loads, Path(rows_path).read_text().splitlines()):
        ids, mask = torch.tensor(row["input_ids"]), torch.tensor(row["loss_mask"], dtype=torch.bool)
        logits = model(ids[None]).logits[0]
        losses.append(torch.nn.functional.cross_entropy(logits[:-1], ids[1:], reduction="none")[mask[1:]])
    return torch.cat(losses).mean()


def print_loss(rows_path: str, directory: str, adapter_directory: str = "") -> None:
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    if adapter_directory:
        from peft import PeftModel

        model = PeftModel.from_pretrained(model, adapter_directory)
    print(compute_loss(model, rows_path).item())


def compare_update(rows_path: str, directory: str, trained_directory: str) -> None:
    """Assert that the trained weights are the initial ones minus their gradient."""
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    gradients = torch.autograd.grad(compute_loss(model, rows_path), list(model.parameters()))
    trained = load_file(f"{trained_directory}/model.safetensors")
    for (name, parameter), gradient in zip(model.named_parameters(), gradients, strict=True):
        assert (parameter - trained[name] - gradient).norm() < 1e-3 * gradient.norm(), name


def print_prompt_ids(directory: str, messages: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(directory)
    print(tokenizer.apply_chat_template(json.loads(messages), add_generation_prompt=True)["input_ids"])


def print_scalars(directory: str) -> None:
    """Print the tag, step and value of each scalar that TensorBoard reads."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(directory).Reload()
    for tag in events.Tags()["scalars"]:
        for event in events.Scalars(tag):
            print(json.dumps([tag, event.step, event.value]))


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
