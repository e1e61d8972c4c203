package format

// Rounding noise. Fresh keys alone make it uniform, and independent between steps. It also takes in the numbers that
// it rounds, which keeps it fresh when the keys are not: in an optimizer that is rebuilt for every step, and between
// tensors, which may all have the same keys.

import "goptim/gosrc/internal/ir"

// Spread scatters a row-major index plus a key over a word. It is linear, so a loop gets it from a Ramp.
func Spread(keyedIndex ir.U) ir.U { return keyedIndex.Mul(ir.Int(0x7FEB352D)) }

// SpreadRamp is the Spread of the element in each lane, when lanes are some elements apart.
// The kernel must take an rng.Noise.
func SpreadRamp(k *ir.Kernel, apart uint32) ir.U {
	return ir.Ramp(Spread(k.Word("Index").Add(k.Word("Key"))), Spread(k.Word("Stride").Mul(ir.Int(apart))))
}

// Hash is the word that the 16-bit operands of an element share.
func Hash(spread ir.U, grad ir.F) ir.U {
	x := spread.Xor(grad.Bits())
	return x.Xor(x.Shr(15))
}

// Noise is the random word that rounds one operand's result. Its high bits are the good ones.
func Noise(hash ir.U, result ir.F, salt ir.U) ir.U { return hash.Xor(result.Bits()).Mul(salt) }

func laneNoise(k *ir.Kernel, result ir.F, r Random) *ir.U {
	return new(Noise(Hash(SpreadRamp(k, 1), r.Grad), result, r.Salt))
}

// levelNoise is the noise of an 8-bit moment, the 20 bits that a level drops, at no cost in multiplications. It walks
// the elements in golden-ratio steps from a random start, and the last bits of each result become its first.
func levelNoise(k *ir.Kernel, result ir.F, salt ir.U) ir.U {
	const golden, lastBits = 0x9E3779B9, 10
	walk := ir.Ramp(k.Word("Key").Mul(salt).Add(k.Word("Index").Mul(ir.Int(golden))), ir.Int(golden))
	return walk.Add(result.Bits().Shl(32 - lastBits)).Shr(32 - levelShift)
}
