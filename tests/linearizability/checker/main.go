// Reads objects' histories as JSON, and writes Porcupine's verdict on each: Ok, Illegal or Unknown.
package main

import (
	"encoding/json"
	"log"
	"math"
	"os"
	"time"

	"github.com/anishathalye/porcupine"
)

const patience = 60 * time.Second // for each history

type call struct {
	Action string
	Args   []int64
	Result []int64 // nil if it is not known; the call may then take effect at any later time, or never
	Began  int64
	Ended  *int64
}

func (c call) gave(value int64) bool { return c.Result == nil || c.Result[0] == value }

func number(truth bool) int64 {
	if truth {
		return 1
	}
	return 0
}

// A register is a counter, a reference, a map's key or a set's member. 0 stands for nothing.
func register(state interface{}, c call) (bool, interface{}) {
	value := state.(int64)
	switch c.Action {
	case "read":
		return c.gave(value), value
	case "write":
		return true, c.Args[0]
	case "add":
		return c.gave(value + c.Args[0]), value + c.Args[0]
	case "delete":
		return c.gave(number(value != 0)), int64(0)
	case "swap":
		if value == c.Args[0] {
			return c.gave(1), c.Args[1]
		}
		return c.gave(0), value
	}
	panic(c.Action)
}

// A lock, and a value that only its holder's fence may write.
type guarded struct{ holder, lastFence, value int64 }

func lock(state interface{}, c call) (bool, interface{}) {
	s := state.(guarded)
	switch c.Action {
	case "acquire":
		fence := c.Result[0]
		return s.holder == 0 && fence > s.lastFence, guarded{fence, fence, s.value}
	case "release":
		return s.holder == c.Args[0], guarded{0, s.lastFence, s.value}
	case "write":
		if s.holder == c.Args[0] {
			return c.gave(1), guarded{s.holder, s.lastFence, c.Args[1]}
		}
		return c.gave(0), s
	case "read":
		return c.gave(s.value), s
	}
	panic(c.Action)
}

// The whole bank is one object, so a history that is linearizable is strictly serializable.
type balances [4]int64

func bank(state interface{}, c call) (bool, interface{}) {
	s := state.(balances)
	switch c.Action {
	case "audit":
		return s == *(*balances)(c.Result), s
	case "transfer":
		from, to, amount := c.Args[0], c.Args[1], c.Args[2]
		saw := s[from] == c.Result[0] && s[to] == c.Result[1]
		s[from] -= amount
		s[to] += amount
		return saw, s
	}
	panic(c.Action)
}

func model(initial interface{}, step func(interface{}, call) (bool, interface{})) porcupine.Model {
	return porcupine.Model{
		Init: func() interface{} { return initial },
		Step: func(state, input, _ interface{}) (bool, interface{}) { return step(state, input.(call)) },
	}
}

var models = map[string]porcupine.Model{
	"register": model(int64(0), register),
	"lock":     model(guarded{}, lock),
	"bank":     model(balances{}, bank),
}

func main() {
	var histories []struct {
		Model string
		Calls []call
	}
	if err := json.NewDecoder(os.Stdin).Decode(&histories); err != nil {
		log.Fatal(err)
	}
	verdicts := []porcupine.CheckResult{}
	for _, history := range histories {
		var operations []porcupine.Operation
		for _, c := range history.Calls {
			ended := int64(math.MaxInt64)
			if c.Ended != nil {
				ended = *c.Ended
			}
			operations = append(operations, porcupine.Operation{Input: c, Call: c.Began, Return: ended})
		}
		verdicts = append(verdicts, porcupine.CheckOperationsTimeout(models[history.Model], operations, patience))
	}
	if err := json.NewEncoder(os.Stdout).Encode(verdicts); err != nil {
		log.Fatal(err)
	}
}
