"""Compiles what each launcher would launch, for GPUs that need not be there, and prints what came of it."""

import json
import re
import subprocess
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from retro_mem.kernels import codes, gpu

TYPES = {torch.int8: "i8", torch.uint8: "u8", torch.int32: "i32", torch.int64: "i64", torch.float32: "fp32"}
built = []


def compile_instead(kernel, *args, grid, warmup, **constants):
    kinds = [f"*{TYPES[a.dtype]}" if torch.is_tensor(a) else "fp32" if isinstance(a, float) else "i32" for a in args]
    signature = dict(zip(kernel.arg_names, kinds + ["constexpr"] * len(constants), strict=True))
    aligned = {(place,): [["tt.divisibility", 16]] for place, a in enumerate(args) if torch.is_tensor(a)}
    for sm in 80, 90:
        forms = triton.compile(ASTSource(kernel, signature, constants, aligned), target=GPUTarget("cuda", sm, 32)).asm
        with tempfile.NamedTemporaryFile() as file:
            file.write(forms["cubin"])
            file.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
        facts = {"registers": registers, "stack_bytes": stack, "tensor_cores": "mma." in forms["ptx"]}
        built.append({"kernel": kernel.__name__, "sm": sm, **facts})


triton.JITFunction.run = compile_instead
table, nodes = torch.zeros(9, 2, dtype=torch.int32), torch.zeros(2048, 8, dtype=torch.int32)
for dim, width, flags in (64, 48, None), (192, 600, torch.zeros(9, dtype=torch.uint8)):
    pages, queries = torch.zeros(9, 8, dim // 4 + 4, 16, dtype=torch.int32), gpu.Queries.of(torch.ones(2048, dim), 0)
    gpu.best_entries(pages, table, queries, nodes, 128, width, codes.SEARCH, flags)
    gpu.tile_peaks(pages, table, queries, nodes, codes.SEARCH, flags)
    gpu.rescore(torch.ones(2048, 4 * dim), torch.ones(9, 4 * dim), nodes, l2=flags is None)
gpu.best_entries(pages, table, queries, nodes, 128, 500, codes.ROUTE)
gpu.follow(pages[:, 0, :, 0].contiguous(), torch.tensor([9]), torch.ones(1, 192), torch.ones(1), 0.5, 0, 8)
print(json.dumps(built))
