"""Element-wise operations that inline PTX makes cheaper. The interpreter and AMD GPUs get the same in plain Triton."""

import triton
import triton.language as tl

from .backend import INTERPRETED


@triton.constexpr_function
def compiles_to_ptx() -> bool:
    return not INTERPRETED and tl.target_info.is_cuda()


@triton.jit
def mask_by_bits(scores, words, bit_masks):
    """`scores`, with -inf where `words & bit_masks` is not 0.

    This takes 2 instructions per score. The plain form takes 7, as LLVM packs its predicates into a word and back.
    """
    if compiles_to_ptx():
        masked = tl.inline_asm_elementwise(
            "{ .reg .pred %is_set; .reg .b32 %bit; and.b32 %bit, $2, $3; setp.ne.b32 %is_set, %bit, 0; "
            "selp.f32 $0, 0fFF800000, $1, %is_set; }",
            "=f,f,r,r", [scores, words, bit_masks], tl.float32, is_pure=True, pack=1,
        )  # fmt: skip
    else:
        masked = tl.where(words & bit_masks != 0, float("-inf"), scores)
    return masked


@triton.jit
def zero_below(values, keys, threshold):
    """`values` in float32, with 0 where the int32 `keys` are below `threshold`. See `mask_by_bits` for the reason."""
    if compiles_to_ptx():
        result = tl.inline_asm_elementwise(
            "{ .reg .pred %is_kept; setp.ge.s32 %is_kept, $2, $3; selp.f32 $0, $1, 0f00000000, %is_kept; }",
            "=f,f,r,r", [values, keys, threshold], tl.float32, is_pure=True, pack=1,
        )  # fmt: skip
    else:
        result = tl.where(keys >= threshold, values, 0.0)
    return result


@triton.jit
def lookup(table, indices):
    """table[indices] for int32 indices, of a table that the kernel does not write.

    The result stays in the layout of `indices`. For `tl.load`, Triton would move a tile through shared memory and back.
    """
    dtype: tl.constexpr = table.dtype.element_ty
    if compiles_to_ptx() and dtype.primitive_bitwidth == 64:
        result = tl.inline_asm_elementwise(
            "{ .reg .b64 %address; mad.wide.s32 %address, $2, 8, $1; ld.global.nc.b64 $0, [%address]; }",
            "=l,l,r", [table.to(tl.int64), indices], tl.int64, is_pure=True, pack=1,
        ).to(dtype, bitcast=True)  # fmt: skip
    elif compiles_to_ptx() and dtype.primitive_bitwidth == 32:
        result = tl.inline_asm_elementwise(
            "{ .reg .b64 %address; mad.wide.s32 %address, $2, 4, $1; ld.global.nc.b32 $0, [%address]; }",
            "=r,l,r", [table.to(tl.int64), indices], tl.int32, is_pure=True, pack=1,
        ).to(dtype, bitcast=True)  # fmt: skip
    else:
        result = tl.load(table + indices)
    return result


@triton.jit
def approximate_reciprocal(x):
    """1 / x within 1 ulp, and 0 where that is subnormal. A division takes several more instructions, for that range."""
    if compiles_to_ptx():
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        result = 1 / x
    return result


@triton.jit
def approximate_tanh(x):
    """With a relative error of up to 2^-11, in one special-function instruction where an exact form takes two."""
    if compiles_to_ptx():
        result = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        result = 2 / (1 + tl.exp(-2 * x)) - 1
    return result
