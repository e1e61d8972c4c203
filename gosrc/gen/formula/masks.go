package formula

import (
	"fmt"

	"goptim/gosrc/internal/ir"
	"goptim/gosrc/internal/kernel/call"
	"goptim/gosrc/internal/rng"
)

const topBit = 1 << 31

// MaskKernels lists the loops that draw torch's own Bernoulli masks.
func MaskKernels() []*ir.Kernel { return []*ir.Kernel{twist(), mask(1), mask(2), mask(4)} }

// twist may write the array that it reads: no word depends on the 226 before it, and no loop takes as many at once.
func twist() *ir.Kernel {
	k := ir.New[rng.Chance]("Twist", "Twist", "continues the sequence of a Mersenne Twister")
	words := func(index int) ir.Stream { return ir.Stream{Index: index, Size: 4} }
	first, second := words(call.FirstWords).Uint(), words(call.SecondWords).Uint()
	joined := first.And(ir.Int(topBit)).Or(second.And(ir.Int(topBit - 1)))
	ifOdd := second.Shl(31).Sar(31).And(ir.Int(rng.TwisterMatrix))
	ir.Store(k, words(call.Drawn), words(call.MiddleWords).Uint().Xor(joined.Shr(1)).Xor(ifOdd))
	return k
}

func mask(size int) *ir.Kernel {
	k := ir.New[rng.Chance](fmt.Sprint("Mask", 8*size), fmt.Sprintf("Mask[%d]", size),
		fmt.Sprintf("turns pairs of a Mersenne Twister's words into a mask of %d-bit elements", 8*size))
	high := temper(ir.Stream{Index: call.FirstWords, Size: 8}.Uint()).And(ir.Int(1<<(53-32) - 1))
	low := temper(ir.Stream{Index: call.SecondWords, Size: 8}.Uint())
	lowIsLess := low.Xor(ir.Int(topBit)).Less(k.Word("Low").Xor(ir.Int(topBit))) // without their signs
	limit := k.Word("High").Add(ir.If(lowIsLess, ir.Int(1), ir.Int(0)))
	ir.Store(k, ir.Stream{Index: call.Drawn, Size: size, Far: true}, ir.If(high.Less(limit), k.Word("One"), ir.Int(0)))
	return k
}

// temper makes an output from a word of the sequence.
func temper(word ir.U) ir.U {
	word = word.Xor(word.Shr(11))
	word = word.Xor(word.Shl(7).And(ir.Int(0x9D2C5680)))
	word = word.Xor(word.Shl(15).And(ir.Int(0xEFC60000)))
	return word.Xor(word.Shr(18))
}
