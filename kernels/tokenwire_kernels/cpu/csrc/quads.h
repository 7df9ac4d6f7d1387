/* The layout of a step of codes for integer arithmetic.
 *
 * A quad is four depths of one column, as the bytes of a 32-bit word: what one lane of a dot product
 * instruction takes. A step is as many rows of PANEL words as a code has bits.
 *
 * - 8 bits: row 2 * quad + panel holds the codes plus 128.
 * - 4 bits: row `quad` holds the first panel in the low half of each byte, and the second in the high half.
 * - 5 and 6 bits: the low four bits are as above, and rows 4 and 5 hold the others. */

enum { QUADS = PANEL / 4 };

/* Some bits of a code lie in this row of the step, from this bit of each byte on. */
struct place {
    int row, shift;
};

INLINE struct place low_bits_place(enum type type, int quad, int panel) {
    return type == INT8 ? (struct place){2 * quad + panel, 0} : (struct place){quad, 4 * panel};
}

INLINE struct place high_bits_place(enum type type, int quad, int panel) {
    return type == UINT5 ? (struct place){4, 2 * quad + panel} : (struct place){4 + panel, 2 * quad};
}

INLINE uint32_t in_each_byte(uint32_t byte) { return byte * 0x01010101; }

/* A quad of each of LANES columns, with a code in each byte. */
INLINE uvec load_quads(enum type type, const char *step, int quad, int panel, int part) {
    const uint32_t *words = (const uint32_t *)step + part * LANES;
    const struct place low = low_bits_place(type, quad, panel), high = high_bits_place(type, quad, panel);
    uvec codes = (uvec)load(words + low.row * PANEL);
    if (type == INT8) return codes;
    codes = codes >> low.shift & in_each_byte(15);
    if (code_bits(type) == 4) return codes;
    uvec others = (uvec)load(words + high.row * PANEL);
    others = high.shift < 4 ? others << (4 - high.shift) : others >> (high.shift - 4);
    return codes | (others & in_each_byte(type == UINT5 ? 0x10 : 0x30));
}

/* Twice an E2M1 number is an integer. This is that plus FLOAT4_ZERO, by code. */
enum { FLOAT4_ZERO = 12 };
static const uint8_t FLOAT4_INTEGERS[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
