"""Calls with position terms, as Hypothesis draws them, and their check against the definitions in float64."""

import gc

import strategies
import torch
from contract import able_backends, build_mask, random_inputs, upstream_gradients
from hypothesis import strategies as st
from reference import Definitions, error, error_bound, exact_attention, leaves

import attnlayers
from attnlayers import attention
from attnlayers.diagnostics._measure import peak_bytes

HEAD_DIM = 16


@st.composite
def term_parts(draw, shape, offsets, names=("RelativeKeys", "DistanceBias", "ALiBi"), head_dim=HEAD_DIM, gated=None):
    """(name, the tensors' shapes, the other arguments)"""
    batch, heads, q_len, k_len = shape
    name = draw(st.sampled_from(names))
    options = {"offset": draw(offsets)}
    if name == "ALiBi":
        return name, {"slopes": draw(st.sampled_from([(heads,), (batch, heads)]))}, options
    table = draw(st.sampled_from([heads, 1])), draw(st.sampled_from([5, 1, q_len + k_len + 3, k_len + 1]))
    options["center"] = draw(st.none() | st.integers(-3, table[1] + 3))
    if name == "RelativeKeys":
        options["scale"] = draw(st.sampled_from([None, 0.1]))
        return name, {"query": (batch, heads, q_len, head_dim), "keys": (*table, head_dim)}, options
    gates = st.sampled_from([{"gate": (batch, heads, q_len)}, {"gate": (batch, 1, q_len)}])
    gate = draw(gates) if (draw(st.booleans()) if gated is None else gated) else {}
    return name, {"table": table} | gate, options


def agree_on_an_offset(draw, shape, parts):
    """Gives it to the parts. Returns it, and what a term must be given to stand there too."""
    shift = st.integers(-shape[2] - 2, shape[3] + 2)
    offset = draw(st.none() | shift | st.lists(shift, min_size=shape[0], max_size=shape[0]))
    for _, arguments in leaves(parts):
        if "offset" in arguments:
            arguments["offset"] = offset
    return offset, None if any("offset" in arguments for _, arguments in parts) else offset


@st.composite
def cases(draw):
    kinds = st.sampled_from(["Window", "Padding", "Causal", "Chunked", "Union", "Dense", "BlockSparse"])
    names = draw(st.lists(kinds, max_size=2)) + draw(st.sampled_from([[], [], ["Restart"], ["Packed"]]))
    shape, parts = draw(strategies.masks(names))
    offset, own_offset = agree_on_an_offset(draw, shape, parts)
    terms = draw(st.lists(term_parts(shape, st.just(own_offset)), min_size=1, max_size=2))
    plane = draw(st.none() | st.sampled_from(["qk", "k"]).flatmap(lambda spans: strategies.plane_shapes(spans, shape)))
    options = {"scale": draw(st.sampled_from([0.25, -0.2]))}
    options |= draw(st.sampled_from([{}, {"return_lse": True}, {"return_lse": True, "softcap": 2.0, "sinks": True}]))
    return shape, parts, offset, terms, plane, options


class Call:
    """Every tensor of a case, by name, and the ways to run it."""

    def __init__(self, case, device, dtype, **sizes):
        self.shape, self.parts, self.offset, self.terms, plane, options = case
        self.options, (batch, heads, q_len, k_len) = dict(options), self.shape
        self.tensors = random_inputs(
            device, dtype, batch=batch, heads=heads, q_len=q_len, k_len=k_len, **{"key_heads": 1} | sizes
        )
        shapes = {(n, name): size for n, (_, sizes, _) in enumerate(self.terms) for name, size in sizes.items()}
        shapes |= {"sinks": (heads,)} if self.options.pop("sinks", False) else {}
        shapes |= {} if plane is None else {"plane": plane}
        # Slopes keep the bias of unit scale, like the other inputs.
        scales = {name: 4 / max(8, q_len + k_len) if "slopes" in name else 0.5 for name in shapes}
        self.tensors |= {name: (torch.randn(size) * scales[name]).to(device, dtype) for name, size in shapes.items()}

    def results(self, function, tensors):
        tensors = {name: tensor.detach().requires_grad_() for name, tensor in tensors.items()}
        heads = {name: tensors[name] for name in ("query", "key", "value", "sinks") if name in tensors}
        terms = [
            (kind, {name: tensors[n, name] for name in sizes} | options)
            for n, (kind, sizes, options) in enumerate(self.terms)
        ]
        outputs = function(heads, terms, tensors.get("plane"))
        outputs = dict(zip(("out", "lse") if self.options.get("return_lse") else ("out",), outputs, strict=False))
        upstream = [upstream_gradients(heads)[name].to(tensor) for name, tensor in outputs.items()]
        gradients = torch.autograd.grad(list(outputs.values()), list(tensors.values()), upstream)
        return {name: t.cpu() for name, t in (outputs | dict(zip(tensors, gradients, strict=True))).items()}

    def exact(self):
        def formula(heads, terms, plane):
            definitions, scale = Definitions(*self.shape), self.options["scale"]
            visible, bias = definitions.visible(self.parts), 0 if plane is None else plane
            for kind, arguments in terms:
                arguments = arguments | ({"scale": arguments["scale"] or scale} if "scale" in arguments else {})
                bias = bias + getattr(definitions, kind)(**arguments | {"offset": self.offset})
            return exact_attention(
                **heads, visible=visible, bias=bias, scale=scale, softcap=self.options.get("softcap")
            )

        return self.results(formula, {name: tensor.cpu().double() for name, tensor in self.tensors.items()})

    def under(self, backend):
        def run(heads, terms, plane):
            bias = plane
            for kind, arguments in terms:
                term = getattr(attnlayers, kind)(**arguments)
                bias = term if bias is None else bias + term
            # Lists stay on the host, where equal offsets can be told from others.
            mask = build_mask(self.parts, heads["query"].device, None)
            returned = attention(**heads, mask=mask, bias=bias, backend=backend, **self.options)
            return returned if isinstance(returned, tuple) else (returned,)

        return self.results(run, self.tensors)

    def check(self, backends=None):
        plain = {name: self.tensors[name] for name in ("query", "key", "value", "sinks") if name in self.tensors}
        exact, naive = self.exact(), self.under("naive")
        for backend in backends or able_backends(plain | self.options):
            got, is_torchs = self.under(backend), backend == "sdpa" or (backend == "auto" and plain["query"].is_cpu)
            if is_torchs and plain["query"].element_size() == 2:
                got = {"out": got["out"]}  # the accuracy rule does not cover that kernel's gradients
            for name, tensor in got.items():
                bound = error_bound([plain["query"].dtype], error(naive[name], exact[name]))
                assert error(tensor, exact[name]) <= bound * self.leeway(name), (backend, name)

    def leeway(self, name):
        """An entry's gradient adds up the rounding errors of all its scores, and a slope's weighs them by distance."""
        batch, heads, q_len, k_len = self.shape
        if name[1] not in ("table", "keys", "slopes") or q_len + k_len <= 40:
            return 1
        return (batch * heads * q_len) ** 0.5 * (max(1, k_len / 20) if name[1] == "slopes" else 1) / 4 + 1


def peak_requested(run, device):
    """The GPU's allocator may hand out a block up to 1 MiB too large, depending on what earlier tests left in it."""
    if device == "cpu":
        return peak_bytes(run, [])
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    run()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
