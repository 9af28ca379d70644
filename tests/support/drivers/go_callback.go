// Go checks that a call from C arrives on the stack that it knows for the thread.
package main

/*
#include "ordinary.h"
long fromGo(void);
*/
import "C"
import (
	"fmt"
	"runtime"
)

//export fromGo
func fromGo() C.long {
	for n := 0; n < 50; n++ { // the collector's signals come to threads that are in the library
		C.work(0)
		runtime.GC()
	}
	return C.long(len(fmt.Sprint(C.work(99))))
}

func main() {
	results := make(chan C.long)
	for n := 0; n < 8; n++ {
		go func() { results <- C.calls((*[0]byte)(C.fromGo)) }()
	}
	for n := 0; n < 8; n++ {
		fmt.Print(<-results)
	}
}
