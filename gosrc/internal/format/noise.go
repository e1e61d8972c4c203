package format

// Rounding noise. Fresh keys alone make it uniform, and independent between steps. It also takes in the numbers that
// it rounds, which keeps it fresh when the keys are not: in an optimizer that is rebuilt for every step, and between
// tensors, which may all have the same keys.

import "goptim/gosrc/internal/ir"

// Hash is the word that the 16-bit operands of an element share, given its row-major index plus a key.
func Hash(keyedIndex ir.U, grad ir.F) ir.U {
	x := keyedIndex.Xor(grad.Bits()).Mul(ir.Int(0x7FEB352D))
	return x.Xor(x.Shr(15))
}

// Noise is the random word that rounds one operand's result. Its high bits are the good ones.
func Noise(hash ir.U, result ir.F, salt ir.U) ir.U { return hash.Xor(result.Bits()).Mul(salt) }

// KeyedIndex is what Hash takes for a call's first element. The kernel must take an rng.Noise.
func KeyedIndex(k *ir.Kernel) ir.U { return k.Word("Index").Add(k.Word("Key")) }

func laneNoise(k *ir.Kernel, result ir.F, r Random) *ir.U {
	return new(Noise(Hash(ir.Ramp(KeyedIndex(k), k.Word("Stride")), r.Grad), result, r.Salt))
}

// levelNoise is the noise of an 8-bit moment, the 20 bits that a level drops, at no cost in multiplications. It walks
// the elements in golden-ratio steps from a random start, and the last bits of each result become its first.
func levelNoise(k *ir.Kernel, result ir.F, salt ir.U) ir.U {
	const golden, lastBits = 0x9E3779B9, 10
	walk := ir.Ramp(k.Word("Key").Mul(salt).Add(k.Word("Index").Mul(ir.Int(golden))), ir.Int(golden))
	return walk.Add(result.Bits().Shl(32 - lastBits)).Shr(32 - levelShift)
}
