// Command steps reads training runs as JSON and writes the weights that each ends with, for the Python tests.
package main

import (
	"encoding/json"
	"log"
	"os"

	"goptim/gosrc/optim"
)

type run struct {
	Rule        string
	Values      map[string]float64
	MaxGradNorm float64
	Weights     []float32
	Grads       [][]float32 // one for each step
}

func main() {
	var runs []run
	check(json.NewDecoder(os.Stdin).Decode(&runs))
	var results [][]float32
	for _, r := range runs {
		options := []optim.Option{optim.WithMaxGradNorm(r.MaxGradNorm)}
		for name, value := range r.Values {
			options = append(options, optim.With(name, value))
		}
		opt, err := optim.New(r.Rule, r.Values["lr"], options...)
		check(err)
		params := [][]float32{r.Weights}
		for _, grad := range r.Grads {
			check(opt.Step(params, [][]float32{grad}))
		}
		check(opt.Eval(params))
		results = append(results, r.Weights)
	}
	check(json.NewEncoder(os.Stdout).Encode(results))
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
