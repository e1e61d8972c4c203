package ir

// SoftHalf rewrites an OpToHalf or OpFromHalf node with integer operations, for CPUs that cannot convert.
// Its halves are the low 16 bits of a lane. No step passes through a float32 subnormal, which may be flushed.
func SoftHalf(n *Node) *Node {
	if n.Op == OpToHalf {
		return softNarrow(F{n.Args[0]}).Node
	}
	return softWiden(U{n.Args[0]}).Node
}

const halfRebias = (127 - 15) << 23

func softWiden(h U) F {
	magnitude := h.And(Int(0x7fff))
	normal := magnitude.Shl(13).Add(Int(halfRebias))
	subnormal := magnitude.Convert().Mul(Num(0x1p-24)).Bits()
	bits := If(magnitude.Less(Int(0x0400)), subnormal, normal)
	bits = bits.Or(If(Int(0x7bff).Less(magnitude), Int(0x7f800000), Int(0)))
	return bits.Or(h.Xor(magnitude).Shl(16)).Float()
}

func softNarrow(x F) U {
	magnitude := x.Abs()
	bits := magnitude.Min(Num(65536)).Bits()
	normal := bits.Sub(Int(halfRebias - 0xfff)).Add(bits.Shr(13).And(Int(1))).Shr(13)
	// Next to 0.5 a float32 has the spacing of the subnormal halves, so the addition does the rounding.
	subnormal := magnitude.Add(Num(0.5)).Bits().Sub(Num(0.5).Bits())
	h := If(magnitude.Less(Num(0x1p-14)), subnormal, normal)
	h = h.Or(If(x.IsNaN(), Int(0x0200), Int(0)))
	return h.Or(x.Bits().Shr(16).And(Int(0x8000)))
}
