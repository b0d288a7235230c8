"""The batch-norm operators that torch implements for CUDA only, in plain PyTorch. Inputs are `[B, C, ...]`."""

import torch


def _by_channel(values):
    """`[C, values per channel]`, in at least float32."""
    return values.transpose(0, 1).flatten(1).to(torch.promote_types(values.dtype, torch.float32))


def _against(input, per_channel):
    return per_channel.view(-1, *[1] * (input.ndim - 2))


def batch_norm_stats(input, eps):
    variance, mean = torch.var_mean(_by_channel(input), dim=1, correction=0)
    return mean, (variance + eps).rsqrt()


def batch_norm_gather_stats_with_counts(input, means, inverse_stds, running_mean, running_var, momentum, eps, counts):
    total = counts.sum()
    mean = counts @ means / total
    variance = counts @ (inverse_stds**-2 - eps + (means - mean) ** 2) / total
    if running_mean is not None:
        running_mean.lerp_(mean, momentum)
        running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def batch_norm_elemt(input, weight, bias, mean, inverse_std, eps):
    output = (input - _against(input, mean)) * _against(input, inverse_std * weight) + _against(input, bias)
    return output.to(input.dtype)


def batch_norm_backward_reduce(gradient, input, mean, inverse_std, weight, *wanted):
    sum_dy = _by_channel(gradient).sum(1)
    sum_dy_xmu = (_by_channel(gradient) * (_by_channel(input) - mean[:, None])).sum(1)
    return sum_dy, sum_dy_xmu, sum_dy_xmu * inverse_std, sum_dy.clone()


def batch_norm_backward_elemt(gradient, input, mean, inverse_std, weight, sum_dy, sum_dy_xmu, counts):
    total = counts.sum()
    along_input = (input - _against(input, mean)) * _against(input, inverse_std**2 * sum_dy_xmu / total)
    centred = gradient - _against(input, sum_dy / total) - along_input
    return (centred * _against(input, inverse_std * weight)).to(input.dtype)


CUDA_ONLY = {
    operator.__name__: operator
    for operator in (
        batch_norm_stats,
        batch_norm_gather_stats_with_counts,
        batch_norm_elemt,
        batch_norm_backward_reduce,
        batch_norm_backward_elemt,
    )
}
