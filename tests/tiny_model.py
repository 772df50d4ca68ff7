"""Randomly initialised models, small enough to train in a moment. Their scores mean nothing."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
WORDS = "Name the colour. Answer is one of: red, green, blue. Question: item <answer> </answer> <question>"


def write_tiny_model(folder, architecture="llama"):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator([WORDS], trainer)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", chat_template=TEMPLATE)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 1024}
    if architecture == "gemma2":
        sizes |= {"num_key_value_heads": 2, "head_dim": 16}
    if architecture != "gpt2":
        sizes["intermediate_size"] = 64
    config = transformers.AutoConfig.for_model(
        architecture, vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=1, **sizes
    )
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
