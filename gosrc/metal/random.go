package metal

import (
	"goptim/gosrc/internal/rng"
	"goptim/gosrc/random"
)

// Uniform is random.Uniform on the GPU.
func Uniform(out []float32, seed uint64) error {
	return fill(out, &rng.Draw{Distribution: rng.Uniform, Seed: seed})
}

// Normal is random.Normal on the GPU.
func Normal(out []float32, seed uint64, mean, std float64) error {
	return fill(out, &rng.Draw{Distribution: rng.Normal, Seed: seed, Loc: mean, Scale: std})
}

// Exponential is random.Exponential on the GPU.
func Exponential(out []float32, seed uint64, rate float64) error {
	return fill(out, &rng.Draw{Distribution: rng.Exponential, Seed: seed, Rate: rate})
}

// Stable is random.Stable on the GPU.
func Stable(out []float32, seed uint64, p random.StableParams) error {
	form := map[bool]rng.Distribution{false: rng.StableS1, true: rng.StableS0}[p.S0]
	return fill(out, &rng.Draw{Distribution: form, Seed: seed, Alpha: p.Alpha, Beta: p.Beta, Loc: p.Loc, Scale: p.Scale})
}

func fill(out []float32, draw *rng.Draw) error {
	shared.RLock()
	defer shared.RUnlock()
	tensor := vector(len(out))
	if err := locate(tensor, out); err != nil {
		return err
	}
	return onGPU.Fill(tensor, draw)
}
