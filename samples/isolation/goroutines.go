// A c-shared library, whose exports leave the caller's stack for a goroutine's.
package main

import "C"

//export go_sum
func go_sum(levels C.long) C.long {
	if levels == 0 {
		return 0
	}
	return levels + go_sum(levels-1)
}

func main() {}
