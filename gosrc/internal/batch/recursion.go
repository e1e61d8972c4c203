package batch

// Recursion is one run of the two loops of L-BFGS (Nocedal and Wright, algorithm 7.4).
type Recursion struct {
	Direction *Tensor // is multiplied, in place, by the inverse Hessian that the history estimates
	Alphas    *Tensor // receives the first loop's coefficient for each entry of the history
	Scale     float64 // the first estimate, as a multiple of the identity

	// The history, oldest first.
	Steps   []*Tensor // of the weights
	Changes []*Tensor // of the gradient
	Rhos    []*Tensor // one over the dot product of the two
}
