"""Stand-ins for the kernels of fla and mamba-ssm. They assert the published contract, and go token by token."""

import itertools

import torch
from torch.nn import functional


def chunk_gated_delta_rule(
    q, k, v, g, beta, initial_state=None, output_final_state=False, use_qk_l2norm_in_kernel=False, cu_seqlens=None, **_
):
    """With `cu_seqlens` there is one row, and a state for each of its sequences."""
    if cu_seqlens is None:
        spans = [(row, 0, q.shape[1]) for row in range(len(q))]
    else:
        assert len(q) == 1
        assert cu_seqlens.dtype == torch.int64
        assert cu_seqlens[0] == 0
        assert cu_seqlens[-1] == q.shape[1]
        spans = [(0, start, end) for start, end in itertools.pairwise(cu_seqlens.tolist())]
    state_shape = v.shape[2], k.shape[3], v.shape[3]
    if initial_state is not None:
        assert initial_state.shape == (len(spans), *state_shape)
        assert initial_state.dtype == torch.float32
    if use_qk_l2norm_in_kernel:
        q, k = (values * torch.rsqrt(values.square().sum(-1, keepdim=True) + 1e-6) for values in (q, k))
    q, k = (values.repeat_interleave(v.shape[2] // values.shape[2], 2) for values in (q, k))
    outputs, states = [], []
    for index, (row, start, end) in enumerate(spans):
        state = torch.zeros(state_shape) if initial_state is None else initial_state[index]
        for query, key, value, decay, rate in zip(*(x[row, start:end] for x in (q, k, v, g, beta)), strict=True):
            state = state * decay.exp().view(len(state), -1, 1)
            state = state + key[:, :, None] * (rate[:, None] * (value - (key[:, None] @ state)[:, 0]))[:, None]
            outputs.append((query[:, None] @ state)[:, 0] * q.shape[3] ** -0.5)
        states.append(state)
    return torch.stack(outputs).view(v.shape), torch.stack(states) if output_final_state else None


def mamba_chunk_scan_combined(
    x,
    dt,
    A,
    B,
    C,
    chunk_size,
    D=None,
    dt_bias=None,
    initial_states=None,
    seq_idx=None,
    dt_softplus=False,
    dt_limit=(0.0, float("inf")),
    return_final_states=False,
    **_,
):
    """There is one state for each row, which is reset wherever `seq_idx` changes."""
    rows, tokens, heads, size = x.shape
    assert dt.shape == (rows, tokens, heads)
    if seq_idx is not None:
        assert (seq_idx.shape, seq_idx.dtype) == ((rows, tokens), torch.int32)
    state = torch.zeros(rows, heads, size, B.shape[3])
    if initial_states is not None:
        assert initial_states.shape == state.shape
        state = initial_states
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (functional.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    B, C = (values.repeat_interleave(heads // values.shape[2], 2) for values in (B, C))
    outputs = []
    for token in range(tokens):
        if seq_idx is not None and token:
            state = state * (seq_idx[:, token] == seq_idx[:, token - 1]).view(-1, 1, 1, 1)
        step = dt[:, token, :, None, None]
        state = state * (step * A[:, None, None]).exp() + step * x[:, token, :, :, None] * B[:, token, :, None]
        outputs.append((state @ C[:, token, :, :, None])[..., 0])
    output = torch.stack(outputs, 1) + (0 if D is None else D[:, None] * x)
    return (output, state) if return_final_states else output
