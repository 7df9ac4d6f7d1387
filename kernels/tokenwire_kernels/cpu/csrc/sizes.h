/* The sizes of numbers, and of the slabs and steps of panels.h. */

INLINE int64_t element_bytes(enum type type) {
    return type == FLOAT32 ? 4 : type == BFLOAT16 || type == FLOAT16 ? 2 : 1;
}
INLINE int64_t slab_bytes(enum type type) { return PANEL * PANEL * element_bytes(type); }

INLINE int code_bits(enum type type) {
    return type == FLOAT4 || type == UINT4 ? 4 : type == UINT5 ? 5 : type == UINT6 ? 6 : 8 * element_bytes(type);
}

INLINE int64_t step_bytes(enum type type) { return STRIP * PANEL / 8 * code_bits(type); }
