package program

// The values that are one number for the whole tensor. They are computed once, and not in every lane.

import "math"

// Ref names a number or its negative: the lowest bit is the sign.
type Ref uint16

// The numbers that leave an operand as it is, whatever the sign of a zero.
const (
	noScale Ref = 0 // 1
	noShift Ref = 2 // -0
)

const fixedNumbers = 2

func refTo(instruction uint16) Ref { return Ref(instruction+fixedNumbers) << 1 }

// Numbers holds a program's numbers for one tensor.
type Numbers struct{ values []float64 }

// At is the value of a number.
func (n *Numbers) At(r Ref) float64 {
	if r&1 != 0 {
		return -n.values[r>>1]
	}
	return n.values[r>>1]
}

// Compute finds the numbers of a tensor of some length, given the totals of the leading Sums. Unless double is
// set, each is rounded to float32.
func (n *Numbers) Compute(p *Program, totals []float64, length int64, double bool) {
	n.values = resized(n.values, fixedNumbers+len(p.Instructions))
	n.values[noScale>>1], n.values[noShift>>1] = 1, math.Copysign(0, -1)
	values := n.values[fixedNumbers:]
	set := func(index uint16, x float64) {
		if !double {
			x = float64(float32(x))
		}
		values[index] = x
	}
	for i, total := range totals {
		switch p.SumOp(i) {
		case Mean:
			total /= float64(length)
		case Norm:
			total = math.Sqrt(total)
		}
		set(p.Sums[i], total)
	}
	for _, index := range p.numbers {
		in := &p.Instructions[index]
		var args [3]float64
		for i, arg := range in.args() {
			args[i] = values[arg]
		}
		set(index, in.Apply(args[0], args[1], args[2]))
	}
}

// Apply computes an element-wise instruction in float64. Rounded to float32, that is also float32's own result.
func (in *Instruction) Apply(a, b, c float64) float64 {
	switch in.Op {
	case Neg:
		return -a
	case Abs:
		return math.Abs(a)
	case Sign:
		return truth(a > 0) - truth(a < 0)
	case Sqrt:
		return math.Sqrt(a)
	case Add:
		return a + b
	case Mul:
		return a * b
	case Div:
		return a / b
	case Max:
		return pick(a > b || math.IsNaN(a), a, b)
	case Min:
		return pick(a < b || math.IsNaN(a), a, b)
	case Less:
		return truth(a < b)
	case LessEqual:
		return truth(a <= b)
	case Equal:
		return truth(a == b)
	case Where:
		return pick(a == 0, c, b)
	default:
		return in.Number
	}
}

func pick(condition bool, then, otherwise float64) float64 {
	if condition {
		return then
	}
	return otherwise
}

// Start is the total of a sum over no elements.
func (o Op) Start() float64 {
	switch o {
	case Greatest:
		return math.Inf(-1)
	case Least:
		return math.Inf(1)
	default:
		return 0
	}
}

// Join adds a partial total of a sum to another.
func (o Op) Join(total, part float64) float64 {
	switch o {
	case Greatest:
		return pick(total > part || math.IsNaN(total), total, part)
	case Least:
		return pick(total < part || math.IsNaN(total), total, part)
	default:
		return total + part
	}
}
