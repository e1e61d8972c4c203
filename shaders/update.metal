// Steps one weight per thread, by any rule. The host fills in Update from the rule's declaration.
kernel void update(constant Walk &walk [[buffer(0)]],
                   constant Update &u [[buffer(1)]],
                   device uchar *weight [[buffer(2)]],
                   const device uchar *grad [[buffer(3)]],
                   device uchar *slot0 [[buffer(4)]],
                   device uchar *slot1 [[buffer(5)]],
                   device uchar *slot2 [[buffer(6)]],
                   device uchar *slot3 [[buffer(7)]],
                   device uchar *residual [[buffer(8)]],
                   uint position [[thread_position_in_grid]]) {
    static_assert(MaxSlots == 4, "each slot needs a buffer");
    if (position >= walk.Count) {
        return;
    }
    const Offsets at = locate(walk, position);
    device uchar *slots[MaxSlots] = {slot0, slot1, slot2, slot3};
    const bool compensated = u.Stored[Weight].Rounding == Compensated;
    const bool is_half = u.Stored[Weight].Type == Float16;

    Element e = {};
    e.Weight = load_value(weight, at.of[Weight], u.Stored[Weight].Type);
    e.Grad = load_value(grad, at.of[Grad], u.Stored[Grad].Type);
    // A constant bound lets the compiler unroll these loops, and keep the arrays in registers.
    for (uint s = 0; s < MaxSlots; s++) {
        if (s < u.SlotCount) {
            e.Slots[s] = load_value(slots[s], at.of[Slot0 + s], u.Stored[Slot0 + s].Type);
        }
    }
    if (compensated) {
        const uint dropped = load_bits(residual, at.of[Residual]);
        e.Weight = is_half ? join_half(e.Weight, dropped) : join_bfloat(e.Weight, dropped);
    }

    e = apply_rule(u.Code, e, u.Coefficients);

    const uint hash = hash_element(u.Noise.Index + at.of[Index] + u.Noise.Key, e.Grad);
    for (uint s = 0; s < MaxSlots; s++) {
        if (s < u.SlotCount) {
            store_value(slots[s], at.of[Slot0 + s], u.Stored[Slot0 + s], e.Slots[s], hash);
        }
    }
    if (compensated) {
        const Split parts = is_half ? split_half(e.Weight) : split_bfloat(e.Weight);
        store_bits(weight, at.of[Weight], parts.Weight);
        store_bits(residual, at.of[Residual], parts.Residual);
    } else {
        store_value(weight, at.of[Weight], u.Stored[Weight], e.Weight, hash);
    }
}
