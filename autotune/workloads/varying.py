"""The `models` suite's varying jobs, which call one model at many seeded random lengths."""

from __future__ import annotations

import abc
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, TypeAlias

from autotune.workloads import models
from autotune.workloads.models import Module
from compiler.runtime.arrays import Array

SUITE = "models_varying"

_IGNORED_LABEL = -100


@dataclass(frozen=True)
class Shape:
    """The lengths that one call of a model's forward sees."""

    tokens: int
    cached: int = 0  # the tokens already in the KV cache

    @property
    def is_decode(self) -> bool:
        return self.cached > 0


@dataclass(frozen=True)
class Batch:
    """Rows of tokens that are padded on the right to the longest of them."""

    tokens: Array
    mask: Array
    labels: Array

    @property
    def length(self) -> int:
        return int(self.tokens.shape[1])


@dataclass(frozen=True)
class Sizes:
    rows: int  # in a batch
    batches: int  # each of which has a length of its own
    shortest: int = 16
    longest: int = 2048
    new_tokens: int = 0  # that are generated after each prompt

    def lengths(self, seed: int) -> list[int]:
        return random.Random(seed).sample(range(self.shortest, self.longest + 1), self.batches)


Lap: TypeAlias = Callable[[Shape], None]  # is called as each step ends
Results: TypeAlias = list[Array]


@dataclass(frozen=True)
class VaryingJob(abc.ABC):
    """A model with random weights, and what is done with each of its batches."""

    name: str
    sizes: Sizes
    is_small: bool = False

    is_training: ClassVar[bool] = False
    keeps_outputs: ClassVar[bool] = False  # whether a step reads what earlier steps returned

    @property
    def summary(self) -> str:
        sizes = self.sizes
        lengths = f"{sizes.shortest} to {sizes.longest} tokens"
        if sizes.new_tokens:
            return f"{sizes.new_tokens} tokens after each of {sizes.batches} prompts of {lengths}"
        return f"{sizes.batches} batches of {sizes.rows} x {lengths}"

    def require(self) -> None:
        models.require_packages(self.name, "transformers")

    def small(self) -> VaryingJob:
        """The same job with two thin layers and a few short batches, for the CPU."""
        sizes = Sizes(min(self.sizes.rows, 2), 4, 16, 48, min(self.sizes.new_tokens, 4))
        return replace(self, sizes=sizes, is_small=True)

    def shortened(self, batches: int) -> VaryingJob:
        """The same job with at most so many batches."""
        sizes = replace(self.sizes, batches=min(batches, self.sizes.batches))
        return replace(self, sizes=sizes)

    def make(self, device: str) -> Module:
        """Builds the model in bfloat16, with the same weights each time."""
        import torch
        import transformers

        torch.manual_seed(0)
        with torch.device(device):
            return self._build(transformers).to(torch.bfloat16).train(self.is_training)

    def batches(self, module: Module, lengths: Sequence[int], seed: int) -> list[Batch]:
        """A batch for each length. Its first row has that length, and the others at least half."""
        import torch

        generator, rows, batches = torch.Generator().manual_seed(seed), self.sizes.rows, []
        for length in lengths:
            ends = torch.randint(length // 2, length + 1, (rows, 1), generator=generator)
            ends[0] = length
            mask = (torch.arange(length) < ends).long()
            tokens = mask * torch.randint(module.config.vocab_size, mask.shape, generator=generator)
            labels = tokens.masked_fill(mask == 0, _IGNORED_LABEL)
            batches.append(Batch(*(each.to(module.device) for each in (tokens, mask, labels))))
        return batches

    @abc.abstractmethod
    def run(self, module: Module, batch: Batch, lap: Lap) -> None:
        """Takes the steps of one batch."""

    @abc.abstractmethod
    def beside_eager(self, module: Module, eager: Module, batch: Batch) -> tuple[Results, Results]:
        """One batch's results from `module`, and from a copy of it that is not compiled."""

    @abc.abstractmethod
    def _build(self, transformers: Any) -> Module: ...


class _OneStepJob(VaryingJob):
    """A job that takes one step for each batch."""

    def run(self, module: Module, batch: Batch, lap: Lap) -> None:
        self._results(module, batch)
        lap(Shape(batch.length))

    def beside_eager(self, module: Module, eager: Module, batch: Batch) -> tuple[Results, Results]:
        return self._results(module, batch), self._results(eager, batch)

    @abc.abstractmethod
    def _results(self, module: Module, batch: Batch) -> Results: ...


class _Encoding(_OneStepJob):
    """Inference with the sizes of BERT-Small, whose result is the last hidden state."""

    def _build(self, transformers: Any) -> Module:
        sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
        sizes |= {"num_hidden_layers": 4, **models.small_layers(self.is_small)}
        config = transformers.BertConfig(max_position_embeddings=self.sizes.longest, **sizes)
        return transformers.BertModel(config, add_pooling_layer=False)

    def _results(self, module: Module, batch: Batch) -> Results:
        import torch

        with torch.no_grad():
            return [module(batch.tokens, attention_mask=batch.mask).last_hidden_state]


class _Training(_OneStepJob):
    """A decoder's forward and backward passes, whose results are the gradients."""

    is_training = True

    def _build(self, transformers: Any) -> Module:
        return _decoder(transformers, self)

    def _results(self, module: Module, batch: Batch) -> Results:
        module.zero_grad()
        module(batch.tokens, attention_mask=batch.mask, labels=batch.labels).loss.backward()
        return [each.grad for each in module.parameters()]


class _Generation(VaryingJob):
    """Greedy `generate()` with its default cache. Each token is a step, and the first a prefill."""

    keeps_outputs = True

    def _build(self, transformers: Any) -> Module:
        return _decoder(transformers, self)

    def run(self, module: Module, batch: Batch, lap: Lap) -> None:
        def end_step(text: Array, scores: Array) -> Array:
            length = text.shape[1]
            lap(Shape(length) if length == batch.length else Shape(1, cached=length - 1))
            return scores

        # A logits processor is called right after each forward, while a streamer may lag a token.
        self._generate(module, batch, logits_processor=[end_step])

    def beside_eager(self, module: Module, eager: Module, batch: Batch) -> tuple[Results, Results]:
        """Each token's logits, and eager's for the same tokens.

        Eager reads what `module` has generated, and does not generate: rounding may tip a near tie
        between two tokens, after which two texts would have nothing in common.
        """
        import torch

        made = self._generate(module, batch, output_logits=True, return_dict_in_generate=True)
        with torch.no_grad():
            expected = eager(made.sequences[:, :-1], logits_to_keep=self.sizes.new_tokens).logits
        return [torch.stack(made.logits, dim=1)], [expected]

    def _generate(self, module: Module, batch: Batch, **options: object) -> Any:
        count = self.sizes.new_tokens
        return module.generate(
            batch.tokens, attention_mask=batch.mask, max_new_tokens=count, **options
        )


def _decoder(transformers: Any, job: VaryingJob) -> Module:
    """A Llama of eight layers. It has no token that ends a text, so none is cut short."""
    sizes = {"hidden_size": 1024, "intermediate_size": 2816, "vocab_size": 32000}
    sizes |= {"num_hidden_layers": 8, "num_attention_heads": 16}
    config = transformers.LlamaConfig(
        num_key_value_heads=2 if job.is_small else 4,
        max_position_embeddings=job.sizes.longest + job.sizes.new_tokens,
        eos_token_id=None,
        use_cache=not job.is_training,
        **(sizes | models.small_layers(job.is_small)),
    )
    return transformers.LlamaForCausalLM(config)


VARYING_JOBS = {
    each.name: each
    for each in (
        _Encoding("varying_bert_inference", Sizes(rows=8, batches=300)),
        _Training("varying_llama_training", Sizes(rows=4, batches=300)),
        _Generation("varying_llama_generate", Sizes(rows=1, batches=30, new_tokens=32)),
        _Encoding("varying_bert_inference_single", Sizes(rows=1, batches=300, longest=512)),
        _Training("varying_llama_training_short", Sizes(rows=4, batches=150, longest=256)),
    )
}


def varying_jobs_named(word: str) -> list[VaryingJob]:
    """The varying jobs that a word of the command line names: all, one or none."""
    if word in (models.SUITE, SUITE):
        return list(VARYING_JOBS.values())
    return [VARYING_JOBS[word]] if word in VARYING_JOBS else []
