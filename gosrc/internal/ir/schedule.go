package ir

import "slices"

// latencies are typical of the CPUs that we run on, in cycles. Any other operation takes one.
// So does a load, which would otherwise start so early that its value is spilled.
var latencies = map[Op]int{
	OpAdd: 3, OpSub: 3, OpMul: 3, OpIntMul: 4, OpSelect: 2, OpSqrt: 20, OpDiv: 14,
	OpToHalf: 6, OpFromHalf: 6, OpIntToFloat: 4, OpTrunc: 4,
}

// Schedule reorders a kernel so that its longest chain starts first, and other work fills that chain's waits.
// A CPU looks only so far ahead, and in a long loop the operations that wait for a square root or a division
// would fill its whole view.
func (k *Kernel) Schedule() {
	nodes := k.Nodes()
	free := map[*Node]bool{} // costs nothing in the loop
	for _, n := range nodes {
		varies := n.Op == OpLane || n.Op == OpLoad || slices.ContainsFunc(n.Args, func(a *Node) bool { return !free[a] })
		free[n] = !varies
	}
	latency := func(n *Node) int {
		if free[n] || n.Op == OpCast {
			return 0
		}
		return max(latencies[n.Op], 1)
	}
	remaining := map[*Node]int{} // from a node's start to the end of its longest chain
	for _, n := range slices.Backward(nodes) {
		remaining[n] += latency(n)
		for _, arg := range n.Args {
			remaining[arg] = max(remaining[arg], remaining[n])
		}
	}

	done, now := map[*Node]int{}, 0 // when each result is ready
	for left := slices.Clone(nodes); len(left) > 0; {
		best, bestStart := -1, 0
		for i, n := range left {
			start, ready := now, !n.overwrites(left)
			for _, arg := range n.Args {
				at, placed := done[arg]
				start, ready = max(start, at), ready && placed
			}
			if ready && (best < 0 || start < bestStart || start == bestStart && remaining[n] > remaining[left[best]]) {
				best, bestStart = i, start
			}
		}
		n := left[best]
		n.order, done[n] = len(done), bestStart+latency(n)
		if latency(n) > 0 {
			now = bestStart + 1
		}
		left = slices.Delete(left, best, best+1)
	}
}

// overwrites reports whether a node is a store that must wait for a load among others. Streams may be one array.
func (n *Node) overwrites(others []*Node) bool {
	return n.Op >= OpStore && slices.ContainsFunc(others, func(other *Node) bool { return other.Op == OpLoad || other.Op == OpLoadBlock })
}
