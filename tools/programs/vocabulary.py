"""The statements that programs are made of.

`{a}`, `{b}` and `{c}` are earlier values, `{d}` and `{e}` are axes of `{a}`, `{k}` is a small whole number, `{s}` a
scalar and `{t}` a type. Eager decides whether a filled-in statement is valid.

Inputs are multiples of a quarter, so most results are exact. A rounded value never goes into a statement that would
magnify its last bit, such as a comparison. That is why there are several lists.
"""


def _lines(text: str) -> list[str]:
    return [statement.strip() for line in text.strip().splitlines() for statement in line.split(" ; ")]


# Exact for exact operands, and no worse than a rounded operand.
GENTLE = _lines("""
    {a} + {b} ; {a} - {b} ; {a} * {b} ; {a} + {s} ; {s} - {a} ; {a} * {s} ; -{a} ; {a}.abs() ; {a}.relu() ; {a}.square()
    torch.add({a}, {b}, alpha={k}) ; torch.maximum({a}, {b}) ; torch.minimum({a}, {b}) ; torch.addcmul({a}, {b}, {c})
    {a}.clamp({s}, {k}) ; {a}.clamp(min={s}) ; {a}.clamp(max={s}) ; F.hardtanh({a}) ; F.leaky_relu({a}, 0.5)
    {a}.float() ; {a}.double() ; {a}.clone() ; {a}.contiguous() ; {a} * {a}.shape[{d}] ; {a} + {b}.numel()
    {a}.sum({d}) ; {a}.sum({d}, keepdim=True) ; {a}.sum() ; {a}.amax({d}) ; {a}.amin({d}, keepdim=True) ; {a}.max()
    {a}.cumsum({d}) ; {a}.diff(dim={d}) ; {a}.diff(n=2, dim={d}) ; {a}.sort({d})[0] ; {a}.topk(2, {d})[0]
    {a}.transpose({d}, {e}) ; {a}.mT ; {a}.movedim({d}, {e}) ; {a}.unsqueeze({d}) ; {a}.squeeze({d}) ; {a}.flatten()
    {a}.flatten({d}) ; {a}.reshape({a}.shape[{d}], -1) ; {a}.reshape(-1, {k}) ; {a}.reshape({a}.shape[::-1])
    {a}.unflatten({d}, (1, -1)) ; {a}.view_as({b}) ; {a}.expand_as({b}) ; {a}.expand({k}, *{a}.shape)
    {a}.select({d}, 0) ; {a}.select({d}, -1) ; {a}[1:] ; {a}[:-1] ; {a}[..., ::2] ; {a}[..., 1:{k}] ; {a}[-{k}:]
    {a}[: {b}.shape[0]] ; {a}[..., {a}.shape[-1] // 2 :] ; {a}[None, ..., 1::2] ; {a}.narrow({d}, 1, {a}.shape[{d}] - 1)
    {a}.diagonal({k} - 2, {d}, {e}) ; {a}.tril({k} - 2) ; {a}.triu() ; {a}.flip({d}) ; {a}.roll({k}, {d})
    {a}.unfold({d}, 2, {k}) ; {a}.chunk(2, {d})[-1] ; {a}.tensor_split(3, {d})[1] ; {a}.split({k}, {d})[0]
    torch.cat([{a}, {b}], {d}) ; torch.stack([{a}, {b}], {d}) ; torch.broadcast_tensors({a}, {b})[0] ; {a}.tile({k})
    {a}.repeat_interleave({k}, {d}) ; {a}.rot90(1, ({d}, {e})) ; torch.diag_embed({a}) ; torch.kron({a}, {b})
    F.pad({a}, (1, {k})) ; F.pad({a}, (-1, {k}), value={s}) ; F.pad({a}, (1, 1), "replicate")
    F.pad({a}, (1, 0), "reflect") ; F.max_pool1d({a}, 2, ceil_mode=True) ; F.max_pool1d({a}, 3, 1, 1)
    F.adaptive_max_pool1d({a}, {k}) ; F.interpolate({a}, scale_factor=2.0)
    {a} @ {b} ; {a}.mT @ {b} ; {a} @ {b}.mT ; F.linear({a}, {b}, {c}) ; torch.outer({a}.flatten(), {b}.flatten()[:3])
    F.conv1d({a}, {a}.new_ones(2, {a}.shape[-2], {k}), padding=1) ; torch.einsum("...i,...i->...", {a}, {b})
    {a}.index_select({d}, torch.arange({a}.shape[{d}] - 1, -1, -1)) ; {a}[torch.arange(-1, {a}.shape[0] - 1)]
    {a}.index_select({d}, torch.tensor([1, 0, 1])) ; {a}[..., [0, -1]] ; {a}.new_ones({a}.shape[{d}], {k})
    torch.zeros_like({a}) ; torch.full_like({a}, {k}) ; torch.arange({a}.shape[{d}]) ; torch.eye({a}.shape[{d}])
""")

# Exact, and only for exact operands.
SHARP = _lines("""
    {a} > {b} ; {a} == {b} ; {a} <= {s} ; {a} != {k} ; {a} & {b} ; {a} | {b} ; {a} ^ {b} ; ~{a} ; {a}.logical_not()
    torch.where({a} > 0, {a}, {b}) ; torch.where(~({a} > {b}), {s}, {c}) ; {a}.masked_fill({b} > 0, {k})
    {a}.floor() ; {a}.ceil() ; {a}.round() ; {a}.trunc() ; {a}.sign() ; {a}.bool() ; {a}.half() ; {a}.isnan()
    {a}.nan_to_num(0, 9, -9).clamp(0, 99).to({t}) ; {a} // {k} ; {a} % {k} ; {a}.fmod({k}) ; {a} ** 2 ; ({a} + 0) << 1
    torch.div({a}, {b}.abs() + 1, rounding_mode="floor") ; torch.div(1, {a}.abs() + 1, rounding_mode="trunc") * {b}
    {a}.argmax({d}) ; {a}.argmin() ; {a}.max({d})[1] ; {a}.argsort(dim={d}, stable=True) ; {a}.any({d}) ; {a}.all()
    {a}.count_nonzero({d}) ; {a}.gather({d}, {a}.argsort(dim={d}, stable=True)) ; {a}[{a} > 0] ; {a}.nonzero()
    {a}.take_along_dim({b}.argmax({d}, keepdim=True), {d}) ; {a}.scatter({d}, {a}.argmax({d}, keepdim=True), {k})
    {a}.scatter_add({d}, torch.zeros_like({a}, dtype=torch.int64), {a}) ; F.one_hot({a}.argmax({d}), 32)
""")

# Rounded, from exact operands.
ROUNDED = _lines("""
    {a} / 3 ; {a} / ({b}.abs() + 1) ; 1 / ({a}.abs() + 1) * {b} ; {a} / {a}.shape[{d}] ; {a}.abs().sqrt()
    {a}.clamp(-4, 4).exp() ; {a}.abs().log1p() ; {a}.sigmoid() ; {a}.tanh() ; {a}.clamp(-9, 9).sin() ; F.gelu({a})
    F.silu({a}) ; F.softplus({a}) ; {a}.softmax({d}) ; {a}.log_softmax({d}) ; {a}.logsumexp({d}) ; {a}.mean({d})
    {a}.mean() ; {a}.var({d}) ; {a}.std({d}, keepdim=True) ; {a}.norm(dim={d}) ; F.normalize({a}, dim={d})
    F.layer_norm({a}, {a}.shape[-1:], eps=0.5) ; {a} / (({a} ** {k}).mean({d}, keepdim=True).abs() + 0.5).sqrt() * {b}
    {a} / (({a} ** 4).mean(-1, keepdim=True) + 0.5).sqrt() * {b} ; F.avg_pool1d({a}, 2, 1, 1)
    F.adaptive_avg_pool1d({a}, {k}) ; F.interpolate({a}, size={k} + 2, mode="linear") ; torch.lerp({a}, {b}, 0.3)
    torch.linspace(0, 1, {a}.shape[{d}]) ; F.mse_loss({a}, {b}) ; F.cosine_similarity({a}, {b}, {d})
    torch.view_as_real(torch.fft.rfft({a}, n={k} + 3, dim={d})) ; torch.fft.fft({a}, dim={d}).real
""")

# Each writes into `{a}`, and so into whatever shares its memory.
WRITES = _lines("""
    {a}.add_({b}) ; {a}.mul_({k}) ; {a}.neg_() ; {a}.clamp_(max={k}) ; {a}.copy_({b}) ; {a}.masked_fill_({b} > 0, {k})
    {a}[0] = {s} ; {a}[..., -1] += {k} ; {a}[1:] = {b}[1:].clone() ; {a}[..., ::2] *= 2 ; {a}[{a} > 0] = {k}
    {a}.select({d}, 0).zero_() ; {a}.transpose({d}, {e})[:1].fill_({k}) ; {a}.diagonal().sub_(1) ; {a}[:{k}] = {b}[0]
    {a}.view(-1)[1::3] = {k} ; {a}[[0, 0], ...] += 1 ; {a}.index_fill_({d}, torch.tensor([0]), {k}) ; {a}.tril_()
    {a}.index_add_({d}, torch.zeros({a}.shape[{d}], dtype=torch.int64), {a}.clone())
""")

# Python's own branches, on sizes and on data. Exact, and only for exact operands.
BRANCHES = _lines("""
    {a} * 2 if {a}.shape[{d}] > 4 else {a} + 1 ; {a}.flip({d}) if {a}.shape[{d}] % 2 else {a}.clone()
    {a}.cumsum({d}) if {a}.shape[{d}] > 1 else {a} * 1 ; {a}.clone() if {a}.numel() else {a}.new_ones({k})
    F.pad({a}, (0, -{a}.shape[-1] % 4)) if {a}.shape[-1] % 4 else {a} ; {a}[:{k}] if {b}.shape[0] > {k} + 2 else {a}
    {a} + {b} if {a}.shape == {b}.shape else {a} ; {a} * {a}.shape[{d}] if {a}.shape[{d}] != 1 else {a} * 1
    {a} * 2 if {a}.sum() > 0 else {a} - 1 ; {a} if ({b} > {k}).any() else {a}.flip({d})
    {a} + {c} if {b}.max() > 2 else {a}
    {a}.nan_to_num(0, 9, -9) if {a}.isnan().any() else {a} ; {a}[1:] if {b}.sum().item() < {s} else {a}.clone()
    {a}[{a} > {k}].max() if {a}[{a} > {k}].numel() else {a}.new_zeros(()) ; {a} if {b}.flatten()[0] else {a}.abs()
    {a} * max({a}.shape[{d}], ({b} > 0).sum())
    {a}.sum({d}) if {b}.min() < -2 and {a}.shape[{d}] > 2 else {a}.amax({d})
""")

# Each writes into `{a}` on one side of a branch only.
BRANCHING_WRITES = _lines("""
    {a}.mul_(2) if {b}.sum() > 0 else None ; {a}.add_({k}) if {b}.shape[0] > 5 else {a}.neg_()
""")
