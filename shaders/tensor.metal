// Finds, loads and stores elements. Types are arguments, the same for all threads of a dispatch, so one
// pipeline serves every mix. A 16-bit element travels as its bits.

struct Offsets {
    uint of[Operands];
};

static inline Offsets locate(constant Walk &walk, uint position) {
    Offsets at = {};
    for (uint d = 0; d < walk.Rank; d++) {
        uint along = position;
        // The outermost axis needs no division, so a flat run has none.
        if (d + 1 < walk.Rank) {
            position /= walk.Axes[d].Size;
            along -= position * walk.Axes[d].Size;
        }
        for (uint operand = 0; operand < Operands; operand++) {
            at.of[operand] += along * walk.Axes[d].Stride[operand];
        }
    }
    return at;
}

static inline uint load_bits(const device uchar *tensor, uint at) {
    return reinterpret_cast<const device ushort *>(tensor)[at];
}

static inline void store_bits(device uchar *tensor, uint at, uint bits) {
    reinterpret_cast<device ushort *>(tensor)[at] = ushort(bits);
}

static inline float load_value(const device uchar *tensor, uint at, uint type) {
    if (type == Float32) {
        return reinterpret_cast<const device float *>(tensor)[at];
    }
    const uint bits = load_bits(tensor, at);
    return type == Float16 ? float(as_type<half>(ushort(bits))) : as_type<float>(bits << 16);
}

// The hash is ignored unless the rounding is Stochastic.
static inline void store_value(device uchar *tensor, uint at, constant Storage &stored, float x, uint hash) {
    if (stored.Type == Float32) {
        reinterpret_cast<device float *>(tensor)[at] = x;
    } else if (stored.Rounding == Stochastic) {
        const uint noise = rounding_noise(hash, x, stored.Salt);
        store_bits(tensor, at, stored.Type == Float16 ? dither_half(stored.Quantity, x, noise)
                                                      : dither_bfloat(stored.Quantity, x, noise));
    } else {
        store_bits(tensor, at, stored.Type == Float16 ? nearest_half(stored.Quantity, x)
                                                      : nearest_bfloat(stored.Quantity, x));
    }
}
