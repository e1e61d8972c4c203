package cpu

// stripWidth is the most columns in a unit, so that a matrix of a few long rows still has units for every thread.
const stripWidth = 16 * tileLength

// stack is the layout of a weight as a stack of matrices. A matrix is cut into bands of rows, each with its own column
// sums, and into strips of columns, each with its own row sums. A unit is one strip of some bands, so threads share
// no sum.
type stack struct {
	matrices, height, width  int64
	bandHeight, bandsPerUnit int64
	bands, strips            int64 // in a matrix
	factors
}

func (s *stack) layOut(shape []int64, length int64) (units int64) {
	s.height, s.width = shape[len(shape)-2], shape[len(shape)-1]
	s.matrices = length / (s.height * s.width)
	// Enough rows that the sums are a small part of the tensor, and few enough that float32 adds them well.
	s.bandHeight = min(max(unitLength/s.width, 64), 512, s.height)
	s.bands, s.strips = ceilDiv(s.height, s.bandHeight), ceilDiv(s.width, stripWidth)
	s.bandsPerUnit = max(unitLength/(s.bandHeight*s.width), 1)
	return ceilDiv(s.matrices*s.bands, s.bandsPerUnit) * s.strips
}

func (s *stack) rowCount() int64 { return s.matrices * s.height }

func (s *stack) columnCount() int64 { return s.matrices * s.width }

// firstRow is that of a band, counted through all the matrices.
func (s *stack) firstRow(band int64) int64 { return band/s.bands*s.height + band%s.bands*s.bandHeight }

// extent is the bands and the columns of a unit.
func (s *stack) extent(unit int64) (firstBand, endBand, left, right int64) {
	firstBand, left = unit/s.strips*s.bandsPerUnit, unit%s.strips*stripWidth
	return firstBand, min(firstBand+s.bandsPerUnit, s.matrices*s.bands), left, min(left+stripWidth, s.width)
}

// runs calls each on the runs of consecutive elements that make up a unit.
func (s *stack) runs(unit int64, each func(from, to int64)) {
	firstBand, endBand, left, right := s.extent(unit)
	from, to := s.firstRow(firstBand)*s.width, s.firstRow(endBand)*s.width
	if s.strips == 1 {
		each(from, to)
		return
	}
	for ; from < to; from += s.width {
		each(from+left, from+right)
	}
}

// block is a part of a tile that is a piece of one row, whole rows of one band, or whole matrices.
type block struct {
	at                      int // in the tile
	matrices, rows, columns int
	row, column             int64 // its first, counted through all the matrices
	band, strip             int64
}

func (b *block) size() int { return b.matrices * b.rows * b.columns }

// blocks cuts a tile of one unit into a few blocks.
func (s *stack) blocks(from int64, n int, each func(block)) {
	for at := 0; at < n; {
		left := int64(n - at)
		row, column := from/s.width, from%s.width
		matrix, inMatrix := row/s.height, row%s.height
		b := block{
			at: at, matrices: 1, rows: 1, columns: int(min(left, s.width-column)),
			row: row, column: matrix*s.width + column, band: inMatrix / s.bandHeight, strip: column / stripWidth,
		}
		switch {
		case column > 0 || left < 2*s.width:
		case inMatrix == 0 && s.bands == 1 && left >= s.height*s.width:
			b.matrices, b.rows = int(left/(s.height*s.width)), int(s.height)
		default:
			b.rows = int(min(left/s.width, min((b.band+1)*s.bandHeight, s.height)-inMatrix))
		}
		each(b)
		at, from = at+b.size(), from+int64(b.size())
	}
}
