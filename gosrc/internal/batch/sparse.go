package batch

// Lookup is one row of a sparse gradient's values.
type Lookup struct {
	Row   int64 // of the weight, with the indexed dimensions counted as one
	Place int64 // among the values
}

// IndexedDims is how many of the weight's leading dimensions a parameter's measured Indices cover.
func (p *Param) IndexedDims() int {
	if len(p.Indices.Shape) == 1 {
		return 1
	}
	return int(p.Indices.Shape[0])
}

// LookupCount is the number of rows in a sparse gradient's values.
func (p *Param) LookupCount() int64 { return p.Indices.Shape[len(p.Indices.Shape)-1] }

// RowWidth is the number of elements in one row of a weight that has elements and a sparse gradient.
func (p *Param) RowWidth() int64 {
	width := int64(1)
	for _, size := range p.Tensors[Weight].Shape[p.IndexedDims():] {
		width *= size
	}
	return width
}
