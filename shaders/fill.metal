// Draws from one counter per thread. Value r of a group's counter c is element (group * Runs + r) * RunLength + c.
kernel void fill(constant Walk &walk [[buffer(0)]],
                 constant Fill &f [[buffer(1)]],
                 device uchar *out [[buffer(2)]],
                 uint counter [[thread_position_in_grid]]) {
    const Samples samples = apply_transform(f.Transform, counter, f.Scalars);
    for (uint run = 0; run < MaxRuns; run++) {
        // A skipped element wraps around, past the count.
        const uint position = (counter / RunLength * f.Runs + run) * RunLength + counter % RunLength - f.Skipped;
        if (run < f.Runs && position < walk.Count) {
            store_value(out, locate(walk, position).of[0], f.Stored, samples.of[run], 0);
        }
    }
}
