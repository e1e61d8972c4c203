package optim_test

import (
	"bytes"
	"encoding"
	"encoding/binary"
	"encoding/gob"
	"encoding/json"
	"flag"
	"hash/crc32"
	"math"
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"goptim/gosrc/optim"
)

func model() list { return list{values(1, 19), values(2, 3), {}, values(3, 5)} }

// train takes some steps. Parameter 1 has no gradient before step 3.
func train(t require.TestingT, opt *optim.Optimizer, params list, from, to uint64) {
	for step := from; step < to; step++ {
		grads := make(list, len(params))
		for i, weights := range params {
			if i != 1 || step >= 3 {
				grads[i] = values(10*step+uint64(i), len(weights))
			}
		}
		require.NoError(t, opt.Step(params, grads))
	}
}

// trained has taken three steps, and skipped one.
func trained(t require.TestingT, rule string, extra ...optim.Option) (*optim.Optimizer, list) {
	opt, params := must(optim.New(rule, 0.1, append(extra, optim.WithMaxGradNorm(2))...)), model()
	train(t, opt, params, 0, 3)
	require.NoError(t, opt.Step(params, list{nil, nil, nil, slices.Repeat([]float32{float32(math.NaN())}, 5)}))
	require.NoError(t, opt.SetLR(0.05))
	return opt, params
}

func saved(t require.TestingT, opt encoding.BinaryMarshaler) []byte {
	data, err := opt.MarshalBinary()
	require.NoError(t, err)
	return data
}

// sealed appends the checksum that a body needs.
func sealed(body []byte) []byte {
	sum := crc32.Checksum(body, crc32.MakeTable(crc32.Castagnoli))
	return binary.LittleEndian.AppendUint32(slices.Clone(body), sum)
}

func unsealed(data []byte) []byte { return slices.Clone(data[:len(data)-4]) }

func TestALoadedOptimizerResumesWithTheSameBits(t *testing.T) {
	forEachRule(t, func(t *testing.T, rule optim.Rule) {
		used := must(optim.New(rule.Name, 1))
		train(t, used, list{values(0, 7)}, 0, 1)
		for _, loaded := range []*optim.Optimizer{new(optim.Optimizer), used} {
			original, want := trained(t, rule.Name)
			got, data := clone(want), saved(t, original)
			require.NoError(t, loaded.UnmarshalBinary(data))
			clear(data)
			train(t, original, want, 3, 8)
			train(t, loaded, got, 3, 8)
			assert.Equal(t, want, got)
			assert.EqualValues(t, 1, loaded.SkippedSteps())
			assert.Equal(t, saved(t, original), saved(t, loaded))
		}
	})
}

// Never rewrite this file: it stands for those that users hold.
func TestVersion1IsStillWrittenAndRead(t *testing.T) {
	golden, err := os.ReadFile("testdata/version1.bin")
	require.NoError(t, err)
	original, want := trained(t, "adam", optim.WithAMSGrad(true), optim.WithWeightDecay(0.25))
	assert.Equal(t, golden, saved(t, original))

	var loaded optim.Optimizer
	require.NoError(t, loaded.UnmarshalBinary(golden))
	got := clone(want)
	train(t, original, want, 3, 5)
	train(t, &loaded, got, 3, 5)
	assert.Equal(t, want, got)
}

// Never rewrite this file either. It holds each rule's saved form, and the weights that two more steps reach.
func TestVersion1OfEveryRuleResumesToTheSameBits(t *testing.T) {
	text, err := os.ReadFile("testdata/version1.json")
	require.NoError(t, err)
	var golden map[string]struct {
		Saved         []byte
		Before, After list
	}
	require.NoError(t, json.Unmarshal(text, &golden))
	require.NotEmpty(t, golden)
	for rule, run := range golden {
		t.Run(rule, func(t *testing.T) {
			var loaded optim.Optimizer
			require.NoError(t, loaded.UnmarshalBinary(run.Saved))
			assert.Equal(t, run.Saved, saved(t, &loaded))
			train(t, &loaded, run.Before, 3, 5)
			assert.Equal(t, run.After, run.Before)
		})
	}
}

func TestJSONAndGobHoldTheState(t *testing.T) {
	type checkpoint struct {
		Pointer *optim.Optimizer
		Value   optim.Optimizer
	}
	opt, _ := trained(t, "adam")
	var viaJSON, viaGob checkpoint
	text, err := json.Marshal(checkpoint{Pointer: opt, Value: *opt})
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(text, &viaJSON))
	var stream bytes.Buffer
	require.NoError(t, gob.NewEncoder(&stream).Encode(&checkpoint{Pointer: opt, Value: *opt}))
	require.NoError(t, gob.NewDecoder(&stream).Decode(&viaGob))
	for _, loaded := range []*optim.Optimizer{viaJSON.Pointer, &viaJSON.Value, viaGob.Pointer, &viaGob.Value} {
		assert.Equal(t, saved(t, opt), saved(t, loaded))
	}

	assert.ErrorAs(t, json.Unmarshal([]byte("{}"), opt), new(*optim.LoadError))
	require.NoError(t, json.Unmarshal([]byte("null"), opt))
	assert.Equal(t, saved(t, viaJSON.Pointer), saved(t, opt))
}

func TestANilOrZeroOptimizerCannotBeSaved(t *testing.T) {
	var none *optim.Optimizer
	_, err := none.MarshalBinary()
	assert.ErrorIs(t, err, optim.ErrZeroOptimizer)
	_, err = json.Marshal(new(optim.Optimizer))
	assert.ErrorIs(t, err, optim.ErrZeroOptimizer)
	assert.ErrorIs(t, none.UnmarshalBinary(saved(t, must(optim.NewAdam(1)))), optim.ErrZeroOptimizer)
}

func TestAnyFlippedBitOrCutIsALoadErrorAndChangesNothing(t *testing.T) {
	source, _ := trained(t, "adam")
	data, opt := saved(t, source), must(optim.NewAdam(1))
	train(t, opt, model(), 0, 1)
	before := saved(t, opt)
	for at := range data {
		require.ErrorAs(t, opt.UnmarshalBinary(data[:at]), new(*optim.LoadError))
		for bit := range 8 {
			damaged := slices.Clone(data)
			damaged[at] ^= 1 << bit
			require.ErrorAs(t, opt.UnmarshalBinary(damaged), new(*optim.LoadError))
		}
	}
	assert.Equal(t, before, saved(t, opt))
}

func TestALoadErrorNamesItsCause(t *testing.T) {
	opt, _ := trained(t, "adam")
	data := saved(t, opt)
	name := bytes.Index(data, []byte("adam"))
	lr := name + len("adam")
	length := lr + 8*len(optim.Rules()[0].Defaults)
	changed := func(at int, to ...byte) []byte {
		body := unsealed(data)
		copy(body[at:], to)
		return sealed(body)
	}
	for reason, bad := range map[string][]byte{
		"do not start as":                        []byte("{}"),
		"checksum is wrong":                      append(slices.Clone(data), 0),
		"of version 2, but":                      changed(8, 2),
		`there is no rule "odam"`:                changed(name, 'o'),
		"lr is -0.05":                            changed(lr+7, data[lr+7]|0x80),
		"cannot have length 1099511627795":       changed(length+5, 1),
		"cannot have taken":                      changed(length+15, 0x80),
		"1 bytes follow":                         sealed(append(unsealed(data), 0)),
		"end too soon":                           sealed(data[:length]),
		"rule adamax, but the optimizer's is ad": saved(t, must(optim.NewAdamax(1))),
	} {
		err := opt.UnmarshalBinary(bad)
		assert.ErrorAs(t, err, new(*optim.LoadError))
		assert.ErrorContains(t, err, reason)
	}
	assert.Equal(t, data, saved(t, opt))
}

// loadsWhollyOrNotAtAll seals its input, so that it gets past the checksum to the parser.
func loadsWhollyOrNotAtAll(t require.TestingT, rule string, body []byte) {
	opt, _ := trained(t, rule)
	want := saved(t, opt)
	if err := opt.UnmarshalBinary(sealed(body)); err != nil {
		require.ErrorAs(t, err, new(*optim.LoadError))
	} else {
		want = sealed(body)
	}
	require.Equal(t, want, saved(t, opt))
}

func TestEditedBytesLoadWhollyOrNotAtAll(t *testing.T) {
	require.NoError(t, flag.Set("rapid.seed", "1"))
	rapid.Check(t, func(t *rapid.T) {
		rule := rapid.SampledFrom(optim.Rules()).Draw(t, "rule").Name
		source, _ := trained(t, rule)
		body := unsealed(saved(t, source))
		at := rapid.IntRange(0, len(body)-1).Draw(t, "at")
		edit := rapid.SliceOfN(rapid.Byte(), 1, 8).Draw(t, "edit")
		removed := rapid.SampledFrom([]int{0, len(edit), len(edit), len(body)}).Draw(t, "removed")
		loadsWhollyOrNotAtAll(t, rule, slices.Replace(body, at, min(at+removed, len(body)), edit...))
	})
}

func FuzzUnmarshalBinary(f *testing.F) {
	all := optim.Rules()
	for i, rule := range all {
		source, _ := trained(f, rule.Name)
		f.Add(uint8(i), unsealed(saved(f, source)))
	}
	f.Fuzz(func(t *testing.T, index uint8, body []byte) {
		loadsWhollyOrNotAtAll(t, all[int(index)%len(all)].Name, body)
	})
}
