package cpu

// Adafactor's loops over short rows run along a block's longest side, since those of a filter such as 3x3 would be mostly overhead.
// Either way a sum takes its terms in row-major order.

import "unsafe"

// addSquares adds the square of each scaled gradient to its row's sum and its column's.
func addSquares[T float](b block, grads []T, scale T, rows []float64, columns []T) {
	height, width := b.rows, b.columns
	switch grads = grads[:b.size()]; {
	case height*width == 1:
		rows, columns = rows[:len(grads)], columns[:len(grads)]
		for i, grad := range grads {
			rows[i] += square(float64(grad * scale))
			columns[i] += square(grad * scale)
		}
	case b.matrices > max(height, width):
		for first := range height * width {
			for at, r, c := first, first/width, first%width; at < len(grads); at, r, c = at+height*width, r+height, c+width {
				scaled := grads[at] * scale
				rows[r] += square(float64(scaled))
				columns[c] += square(scaled)
			}
		}
	case height > width:
		for m := range b.matrices {
			addDownColumns(grads[m*height*width:][:height*width], scale, rows[m*height:][:height], columns[m*width:][:width])
		}
	default:
		for m := range b.matrices {
			for r := m * height; r < (m+1)*height; r++ {
				rows[r] += addAlongRow(grads[r*width:][:width], scale, 0, columns[m*width:])
			}
		}
	}
}

// addDownColumns takes two columns at a time, so that one's sum is added to while the other's is awaited.
func addDownColumns[T float](grads []T, scale T, rows []float64, columns []T) {
	size := int(unsafe.Sizeof(scale))
	rowBytes := len(columns) * size
	for first := address(grads); len(columns) > 1; columns = columns[2:] {
		left, right, offset := columns[0], columns[1], rowBytes-len(columns)*size
		for r := range rows {
			a, b := *at[T](first, offset)*scale, *at[T](first, offset+size)*scale
			rows[r] = rows[r] + square(float64(a)) + square(float64(b))
			left, right, offset = left+square(a), right+square(b), offset+rowBytes
		}
		columns[0], columns[1] = left, right
	}
	if len(columns) == 1 {
		first, sum, offset := address(grads), columns[0], rowBytes-size
		for r := range rows {
			a := *at[T](first, offset) * scale
			rows[r] += square(float64(a))
			sum, offset = sum+square(a), offset+rowBytes
		}
		columns[0] = sum
	}
}

func addAlongRow[T float](grads []T, scale T, sum float64, columns []T) float64 {
	columns = columns[:len(grads)]
	for i, grad := range grads {
		scaled := grad * scale
		columns[i] += square(scaled)
		sum += square(float64(scaled))
	}
	return sum
}

// multiplyOut stores each element's row factor times its column factor.
func multiplyOut[T float](b block, products, rows, columns []T) {
	height, width := b.rows, b.columns
	if products = products[:b.size()]; height*width == 1 {
		rows, columns = rows[:len(products)], columns[:len(products)]
		for i := range products {
			products[i] = columns[i] * rows[i]
		}
		return
	}
	if b.matrices > height {
		for first := range height * width {
			for at, r, c := first, first/width, first%width; at < len(products); at, r, c = at+height*width, r+height, c+width {
				products[at] = columns[c] * rows[r]
			}
		}
		return
	}
	first, size := address(products), int(unsafe.Sizeof(T(0)))
	for m := range b.matrices {
		rows, columns, start, c := rows[m*height:][:height], columns[m*width:][:width], m*height*width, 0
		for ; c+4 <= width; c += 4 {
			multiplyFourColumns(unsafe.Add(first, (start+c)*size), width*size, rows, (*[4]T)(columns[c:]))
		}
		for ; c < width; c++ {
			column, offset := columns[c], (start+c)*size
			for _, row := range rows {
				*at[T](first, offset), offset = column*row, offset+width*size
			}
		}
	}
}

func multiplyFourColumns[T float](first unsafe.Pointer, rowBytes int, rows []T, columns *[4]T) {
	a, b, c, d := columns[0], columns[1], columns[2], columns[3]
	for r, row := range rows {
		products := at[[4]T](first, r*rowBytes)
		products[0], products[1], products[2], products[3] = a*row, b*row, c*row, d*row
	}
}
