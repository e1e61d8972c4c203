package rules

import (
	"math"

	"goptim/gosrc/internal/ir"
	"goptim/gosrc/internal/rule"
)

// AdamWScheduleFree is the rule of Defazio et al. (2024). The weight is their y, at which gradients are taken.
//
// k, weight_sum and lr_max belong to a whole group, and a step reads them as they stood before it.
var AdamWScheduleFree = register(rule.Rule{
	Name: "adamw_schedule_free", Code: 20,
	Doc: "averages its iterates; the caller advances k, weight_sum and lr_max after each step",
	Values: []rule.Value{
		learningRate(2.5e-3),
		{Name: "beta1", Default: 0.9, Range: upToOne},
		{Name: "beta2", Default: 0.999, Range: rule.BelowOne},
		epsilon(1e-8),
		weightDecay,
		{Name: "warmup_steps", Range: rule.NotNegative},
		{Name: "r", Range: rule.Finite},
		{Name: "weight_lr_power", Default: 2, Range: rule.NotNegative},
		{Name: "k", Range: rule.NotNegative},
		{Name: "weight_sum", Range: rule.Range{High: math.MaxFloat64, Want: "finite and not negative"}},
		{Name: "lr_max", Default: -1, Range: rule.Finite},
	},
	Slots:   []rule.Slot{iterate, expAvgSq},
	Int8:    true,
	Formula: rule.NewFormula(prepareScheduleFree, scheduleFreeMayFlush, scheduleFree),
	Advance: advanceSchedule,
	Switch:  switchSchedule,
})

// ScheduleFreeSwitch moves a weight between y, for training, and the average x, for evaluation.
var ScheduleFreeSwitch = register(rule.Rule{
	Name: "schedule_free_switch", Code: 21, Doc: "moves the weight toward z, and ignores the gradient",
	Values:  []rule.Value{{Name: "toward_z", Range: rule.Finite}},
	Slots:   []rule.Slot{iterate},
	Private: true,
	Formula: rule.NewFormula(
		func(s *rule.Step) switchCoefficients[float64] {
			return switchCoefficients[float64]{TowardZ: s.Value("toward_z")}
		},
		neverFlush[switchCoefficients[float64]],
		func(e rule.Element, c *switchCoefficients[ir.F]) rule.Element {
			e.Weight = interpolate(e.Weight, e.Slots[0], c.TowardZ)
			return e
		},
	),
})

// iterate takes whole steps that are far smaller than itself, which 16 bits would drop.
var iterate = rule.Slot{Name: "z", Start: rule.Start{From: rule.FromWeight}, Wide: true}

type switchCoefficients[T any] struct{ TowardZ T }

func switchSchedule(h *rule.Hyper, train bool) rule.Hyper {
	settings := ScheduleFreeSwitch.Defaults()
	if h.Rounding == rule.Compensated {
		settings.Rounding = rule.Compensated
	}
	if train {
		settings.Set("toward_z", 1-h.Value("beta1"))
	} else {
		settings.Set("toward_z", 1-1/h.Value("beta1"))
	}
	return settings
}

// schedule is what one iteration makes of a group's numbers.
type schedule struct {
	lr, lrMax         float64
	weight, weightSum float64 // of this iterate in the average, and of all so far
}

func nextSchedule(h *rule.Hyper) schedule {
	step := h.Value("k") + 1
	next := schedule{lr: h.Value("lr")}
	if warmup := h.Value("warmup_steps"); h.Value("k") < warmup {
		next.lr *= step / warmup
	}
	next.lrMax = max(next.lr, h.Value("lr_max"))
	next.weight = float64(power(step, h.Value("r")) * power(math.Abs(next.lrMax), h.Value("weight_lr_power")))
	next.weightSum = h.Value("weight_sum") + next.weight
	return next
}

func advanceSchedule(h *rule.Hyper) {
	next := nextSchedule(h)
	h.Set("k", h.Value("k")+1)
	h.Set("weight_sum", next.weightSum)
	h.Set("lr_max", next.lrMax)
}

type scheduleFreeCoefficients[T any] struct {
	GradScale       T
	Beta2, Gain2    T
	RootCorrection2 T
	Eps             T
	WeightDecay     T
	Share           T // of z in the new average
	StepSize        T // of z
	WeightStepSize  T // of y
}

func prepareScheduleFree(s *rule.Step) scheduleFreeCoefficients[float64] {
	next, beta2 := nextSchedule(s.Hyper), s.Value("beta2")
	c := scheduleFreeCoefficients[float64]{
		GradScale: s.GradScale,
		Beta2:     beta2, Gain2: 1 - beta2,
		RootCorrection2: 1 / math.Sqrt(1-power(beta2, s.Value("k")+1)),
		Eps:             s.Value("eps"), WeightDecay: s.Value("weight_decay"),
		StepSize: next.lr,
	}
	if next.weightSum != 0 {
		c.Share = next.weight / next.weightSum
	}
	c.WeightStepSize = next.lr * (1 - float64(s.Value("beta1")*(1-c.Share)))
	return c
}

func scheduleFreeMayFlush(c *scheduleFreeCoefficients[float64]) bool {
	return hidesSubnormals(c.Eps) && ordinaryScales(c.GradScale, c.StepSize)
}

func scheduleFree(e rule.Element, c *scheduleFreeCoefficients[ir.F]) rule.Element {
	zero := ir.Num(0)
	grad := e.Grad.Mul(c.GradScale)
	e.Slots[1] = averageSquare(e.Slots[1], grad, c.Beta2, c.Gain2)
	direction := grad.Div(e.Slots[1].Sqrt().Mul(c.RootCorrection2).Add(c.Eps))
	direction = direction.Add(ir.If(c.WeightDecay.Equal(zero), zero, e.Weight.Mul(c.WeightDecay)))
	e.Weight = interpolate(e.Weight, e.Slots[0], c.Share).Sub(direction.Mul(c.WeightStepSize))
	e.Slots[0] = e.Slots[0].Sub(direction.Mul(c.StepSize))
	return e
}
