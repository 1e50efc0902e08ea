"""Models with random weights, and a tokenizer with one character for each token."""

import torch
from tokenizers import Tokenizer, decoders, models
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from workloads import JsonObject

# Past the surrogates, with room for any vocabulary.
FIRST_CODE_POINT = 0x20000


def create_random_model(config: JsonObject, device: torch.device, dtype: torch.dtype) -> nn.Module:
    """The model has no stop token."""
    with device:
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**config, eos_token_id=None), dtype=dtype)


def spell_tokens(token_ids: list[int]) -> str:
    return "".join(chr(FIRST_CODE_POINT + token_id) for token_id in token_ids)


def create_tokenizer(vocab_size: int, **special_token_ids: int) -> PreTrainedTokenizerFast:
    """Reads what `spell_tokens` writes. Any other run of characters is token 0."""
    vocab = {spell_tokens([token_id]): token_id for token_id in range(vocab_size)}
    tokenizer = Tokenizer(models.BPE(vocab, merges=[], unk_token=spell_tokens([0]), fuse_unk=True))
    tokenizer.decoder = decoders.Fuse()
    special_tokens = {name: spell_tokens([token_id]) for name, token_id in special_token_ids.items()}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special_tokens)
