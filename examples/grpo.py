"""GRPO that trains on the very selections with which each rollout was generated, in TRL. It takes seconds on a CPU.

A small random DeepSeek-V3.2 is rewarded for even numbers.
"""

import tempfile

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer

from keysieve.integrations.transformers import enable, pad_selections, record, split_selections

WORDS = {"pad": 0, "end": 1} | {str(number): number for number in range(2, 32)}
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": len(WORDS)}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "q_lora_rank": 32, "index_n_heads": 4, "index_topk": 8}


class ReplayingTrainer(GRPOTrainer):
    """A batch's `selections` column is shuffled and split with the others, and keysieve replays it in the step."""

    def _generate_and_score_completions(self, inputs):
        with record(self.model) as selections:
            batch = super()._generate_and_score_completions(inputs)
        mask = torch.cat([batch["prompt_mask"], batch["completion_mask"]], 1)
        return batch | {"selections": pad_selections(split_selections(selections, mask), mask)}


def even_numbers(completion_ids, **_):
    return [sum(word % 2 == 0 for word in words) / len(words) for words in completion_ids]


def main(steps=12):
    torch.manual_seed(0)
    words = Tokenizer(models.WordLevel(WORDS, "pad"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="pad", eos_token="end")
    config = AutoConfig.for_model("deepseek_v32", pad_token_id=0, eos_token_id=1, bos_token_id=None, **SIZES)
    model = enable(AutoModelForCausalLM.from_config(config), batch_invariant=True, indexer_loss="sparse")
    prompts = Dataset.from_list([{"prompt": " ".join(map(str, range(2, end)))} for end in range(10, 18)])

    with tempfile.TemporaryDirectory() as folder:
        options = {"num_generations": 4, "per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
        options |= {"max_completion_length": 6, "max_steps": steps, "learning_rate": 1e-2, "logging_steps": 1}
        options |= {"use_cpu": not torch.cuda.is_available(), "bf16": torch.cuda.is_available()}
        arguments = GRPOConfig(folder, save_strategy="no", report_to="none", **options)
        trainer = ReplayingTrainer(model, even_numbers, arguments, train_dataset=prompts, processing_class=tokenizer)
        trainer.train()
    return trainer.state.log_history[:-1]


if __name__ == "__main__":
    first, *_, last = main()
    print(*(f"{name}: {first[name]:.3f} → {last[name]:.3f}" for name in ("reward", "indexer_loss")), sep="\n")
