package optimizer

// The saved form, little-endian:
//
//	magic, version (uint32)
//	header
//	the rule's name; its hyperparameters (float64), in declared order
//	for each parameter: its length (int64), or noState and nothing more;
//	    its step count (int64); its scalars, then its slots (float32), in declared order
//	the CRC-32C of all that (uint32)
//
// Any later version must keep the first line and the last.

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"hash/crc32"
	"math"
	"runtime"

	"goptim/gosrc/internal/config"
)

const (
	magic        = "\x89goptim\n"
	version      = 1
	noState      = -1
	checksumSize = 4
	maxCount     = 1 << 53 // of steps, as the engine counts them
)

var order = binary.LittleEndian

type header struct {
	NameLength, ValueCount uint8
	Evaluating             uint8
	MaxGradNorm            float64
	Skipped                int64
	ParamCount             uint64
}

func checksum(data []byte) uint32 { return crc32.Checksum(data, crc32.MakeTable(crc32.Castagnoli)) }

// Save returns everything but the thread count.
func (o *Optimizer) Save() ([]byte, error) {
	if o.isZero() {
		return nil, ErrZeroOptimizer
	}
	defer runtime.KeepAlive(o) // or a GPU's memory could be released while it is read
	of := o.config.Hyper.Rule
	head := header{
		NameLength: uint8(len(of.Name)), ValueCount: uint8(len(of.Values)),
		MaxGradNorm: o.config.MaxGradNorm, Skipped: o.skipped, ParamCount: uint64(len(o.states)),
	}
	if o.evaluating {
		head.Evaluating = 1
	}
	fields := []any{[]byte(magic), uint32(version), head, []byte(of.Name), o.config.Hyper.Values[:len(of.Values)]}
	for _, s := range o.states {
		if s == nil {
			fields = append(fields, int64(noState))
		} else {
			fields = append(append(fields, int64(s.length)), s.fields()...)
		}
	}
	size := checksumSize
	for _, field := range fields {
		size += binary.Size(field)
	}
	data := make([]byte, 0, size)
	for _, field := range fields {
		var err error
		if data, err = binary.Append(data, order, field); err != nil {
			return nil, err
		}
	}
	return order.AppendUint32(data, checksum(data)), nil
}

// fields lists the slices that are saved, in order.
func (s *state) fields() []any {
	fields := []any{s.counter[:], s.scalars}
	for _, slot := range s.slots {
		fields = append(fields, slot)
	}
	return fields
}

// Load makes the optimizer what was saved, on a device. After an error nothing has changed.
func (o *Optimizer) Load(device *Device, data []byte) error {
	if o == nil {
		return ErrZeroOptimizer
	}
	in, err := open(data)
	if err != nil {
		return err
	}
	loaded := Optimizer{device: device}
	defer func() { freeAll(loaded.states) }()
	count, err := loaded.readSettings(in)
	if err != nil {
		return err
	}
	if !o.isZero() {
		if saved, own := loaded.config.Hyper.Rule, o.config.Hyper.Rule; saved != own {
			return loadError("the bytes are of the rule %s, but the optimizer's is %s", saved.Name, own.Name)
		}
		loaded.config.Threads = o.config.Threads
	}
	for range count {
		if err := loaded.readState(in); err != nil {
			return err
		}
	}
	if len(in.rest) > 0 {
		return loadError("%d bytes follow the last parameter", len(in.rest))
	}
	*o, loaded = loaded, *o
	return nil
}

// input is the part of the saved bytes that is still to be read.
type input struct{ rest []byte }

// open checks the magic, the checksum and the version.
func open(data []byte) (*input, error) {
	if !bytes.HasPrefix(data, []byte(magic)) {
		return nil, loadError("the bytes do not start as those of MarshalBinary do")
	}
	end := len(data) - checksumSize
	if end < len(magic) || checksum(data[:end]) != order.Uint32(data[end:]) {
		return nil, loadError("the bytes are damaged or cut short: their checksum is wrong")
	}
	in := &input{rest: data[len(magic):end]}
	var found uint32
	if err := in.read(&found); err != nil {
		return nil, err
	}
	if found != version {
		return nil, loadError("the bytes are of version %d, but this release reads only version %d", found, version)
	}
	return in, nil
}

func (in *input) read(fields ...any) error {
	for _, field := range fields {
		size, err := binary.Decode(in.rest, order, field)
		if err != nil {
			return loadError("the bytes end too soon")
		}
		in.rest = in.rest[size:]
	}
	return nil
}

// readSettings returns the number of parameters that follow.
func (o *Optimizer) readSettings(in *input) (uint64, error) {
	var head header
	if err := in.read(&head); err != nil {
		return 0, err
	}
	name, values := make([]byte, head.NameLength), make([]float64, head.ValueCount)
	if err := in.read(name, values); err != nil {
		return 0, err
	}
	of, err := config.Find(string(name))
	switch {
	case err != nil:
		return 0, loadError("%v", err)
	case len(values) != len(of.Values):
		return 0, loadError("%s has %d hyperparameters, not %d", of.Name, len(of.Values), len(values))
	case head.Skipped < 0 || head.Skipped >= maxCount:
		return 0, loadError("the count of skipped steps is %d", head.Skipped)
	case head.Evaluating > 1 || head.Evaluating == 1 && of.Switch == nil:
		return 0, loadError("%s has no mode %d", of.Name, head.Evaluating)
	}
	o.config = &config.Config{Hyper: of.Defaults(), MaxGradNorm: head.MaxGradNorm}
	copy(o.config.Hyper.Values[:], values)
	if err := o.config.Validate(); err != nil {
		return 0, loadError("%v", err)
	}
	o.skipped, o.evaluating = head.Skipped, head.Evaluating == 1
	return head.ParamCount, nil
}

// readState appends the next parameter's state.
func (o *Optimizer) readState(in *input) error {
	var length int64
	if err := in.read(&length); err != nil {
		return err
	}
	if length == noState {
		o.states = append(o.states, nil)
		return nil
	}
	of, index := o.config.Hyper.Rule, len(o.states)
	// The length is not trusted with an allocation until the bytes are known to be there.
	const elementSize, longest = 4, min(math.MaxInt, 1<<56)
	if length < 0 || length > longest || length*int64(len(of.Slots)*elementSize) > int64(len(in.rest)) {
		return loadError("parameter %d cannot have length %d", index, length)
	}
	s, err := newState(o.device, of, int(length))
	if err != nil {
		return err
	}
	o.states = append(o.states, s)
	if err := in.read(s.fields()...); err != nil {
		return err
	}
	if count := s.counter[0]; count < 0 || count >= maxCount {
		return loadError("parameter %d cannot have taken %d steps", index, count)
	}
	return nil
}

// SaveJSON is Save as a base64 string.
func (o *Optimizer) SaveJSON() ([]byte, error) {
	data, err := o.Save()
	if err != nil {
		return nil, err
	}
	return json.Marshal(data)
}

// LoadJSON reverses SaveJSON. As is usual for JSON, null changes nothing.
func (o *Optimizer) LoadJSON(device *Device, text []byte) error {
	var data []byte
	if err := json.Unmarshal(text, &data); err != nil {
		return loadError("the JSON is not the base64 string that MarshalJSON writes: %v", err)
	}
	if data == nil {
		return nil
	}
	return o.Load(device, data)
}
