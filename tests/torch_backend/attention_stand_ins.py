"""CPU kernels for flash and efficient attention, which demand of a mask what the real ones do."""

import torch


def probabilities(query, key, bias, is_causal, scale):
    scores = query.float() @ repeated(key, query).mT * scale
    if bias is not None:
        assert (bias.shape, bias.dtype, bias.stride(3)) == (scores.shape, query.dtype, 1)
        assert not any(each % 8 for each in (bias.storage_offset(), *bias.stride()[:3]))
        scores = scores + bias
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores).tril() == 0, -torch.inf)
    return scores.softmax(-1)


def repeated(grouped, query):
    return grouped.float().repeat_interleave(query.shape[1] // grouped.shape[1], 1)


def forward(query, key, value, bias, is_causal, scale):
    weights = probabilities(query, key, bias, is_causal, scale or query.shape[3] ** -0.5)
    return [weights @ repeated(value, query)]


def backward(grad, query, key, value, bias, is_causal, scale):
    scale = scale or query.shape[3] ** -0.5
    weights = probabilities(query, key, bias, is_causal, scale)
    by_weight = grad.float() @ repeated(value, query).mT
    by_score = weights * (by_weight - (by_weight * weights).sum(-1, keepdim=True))
    grouped = by_score.mT @ query.float() * scale, weights.mT @ grad.float()
    by_key, by_value = (each.unflatten(1, (key.shape[1], -1)).sum(2) for each in grouped)
    return [by_score @ repeated(key, query) * scale, by_key, by_value, by_score]


def register(library):
    """Gives each op a CPU kernel, whose results are laid out as its meta kernel's are."""

    def add(name, compute):
        op = getattr(torch.ops.aten, name).default

        def kernel(*args, **kwargs):
            given = {each.name: each.default_value for each in op._schema.arguments}
            given |= dict(zip(given, args, strict=False)) | kwargs
            assert "flash" in name or given["key"].shape[1] == given["query"].shape[1]
            with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True):
                fakes = op(*args, **kwargs)
            results = [
                torch.empty_strided(f.shape, f.stride(), dtype=f.dtype) if torch.is_tensor(f) else f
                for f in fakes
            ]
            names = ("query", "key", "value", "attn_bias", "is_causal", "scale")
            grads = args[: compute is backward]
            for result, value in zip(
                results, compute(*grads, *map(given.get, names)), strict=False
            ):
                if result is not None:
                    result.copy_(value)
            return tuple(results)

        library.impl(name, kernel, "CPU")

    for kind in ("flash", "efficient"):
        add(f"_scaled_dot_product_{kind}_attention", forward)
        add(f"_scaled_dot_product_{kind}_attention_backward", backward)
