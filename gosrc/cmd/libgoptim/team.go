package main

// #include "bridge.h"
import "C"

import (
	"cmp"
	"runtime"
	"runtime/cgo"
	"sync"

	"goptim/gosrc/internal/cpu"
	"goptim/gosrc/internal/rule"
)

// team runs work on the caller's OpenMP team. After a torch operator that team is spinning, and would take
// the cores from any other threads.
type team struct {
	handle   cgo.Handle
	parallel C.goptim_parallel
	number   C.thread_number_function
	work     func(number int)
	run      func(count int, work func(number int)) // the method start, bound once
}

// idleTeams keeps each team for good, with its handle, so that a call makes no garbage. There are as many as
// there have been calls at once.
var idleTeams struct {
	sync.Mutex
	list []*team
}

func borrowTeam() *team {
	idleTeams.Lock()
	defer idleTeams.Unlock()
	if last := len(idleTeams.list) - 1; last >= 0 {
		t := idleTeams.list[last]
		idleTeams.list = idleTeams.list[:last]
		return t
	}
	t := new(team)
	t.handle, t.run = cgo.NewHandle(t), t.start
	return t
}

func (t *team) release() {
	t.parallel, t.number, t.work = nil, nil, nil
	idleTeams.Lock()
	defer idleTeams.Unlock()
	idleTeams.list = append(idleTeams.list, t)
}

// threads uses the team if the caller names one.
func (t *team) threads(asked *C.const_threads) (cpu.Threads, error) {
	if asked == nil {
		asked = new(C.const_threads)
	}
	if asked.count < 0 {
		return cpu.Threads{}, &rule.RangeError{Name: "the thread count", Value: float64(asked.count), Want: "at least 0"}
	}
	result := cpu.Threads{Count: allowThreads(min(int(asked.count), cpu.MaxThreads))}
	if asked.parallel != nil {
		t.parallel, t.number, result.Team = asked.parallel, asked.thread_number, t.run
	}
	return result, nil
}

func (t *team) start(count int, work func(number int)) {
	t.work = work
	C.run_on_team(t.parallel, t.number, C.uintptr_t(t.handle), C.unsigned(count))
}

var maxProcs struct {
	sync.Mutex
	unraised int // 0 until a call raises it
}

// allowThreads raises GOMAXPROCS, which under OMP_PROC_BIND starts at the one core of the loading thread.
// It returns the count to use: for 0, what GOMAXPROCS was before any call raised it.
func allowThreads(count int) int {
	maxProcs.Lock()
	defer maxProcs.Unlock()
	current := runtime.GOMAXPROCS(0)
	if count > current {
		maxProcs.unraised = cmp.Or(maxProcs.unraised, current)
		runtime.GOMAXPROCS(count)
	}
	return cmp.Or(count, maxProcs.unraised, current)
}

//export goptim_private_work
func goptim_private_work(handle C.uintptr_t, number C.int) {
	cgo.Handle(handle).Value().(*team).work(int(number))
}
