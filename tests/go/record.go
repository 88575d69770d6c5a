package main

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"strconv"
)

// newRecordValue returns TAG:SEQUENCE: followed by random bytes.
func newRecordValue(tag string, sequence, size int) []byte {
	value := make([]byte, size)
	rand.Read(value)
	copy(value, fmt.Sprintf("%s:%d:", tag, sequence))
	return value
}

func parseLabel(value []byte) (tag string, sequence int) {
	parts := bytes.SplitN(value, []byte(":"), 3)
	sequence, err := strconv.Atoi(string(parts[1]))
	exitOnError(err)
	return string(parts[0]), sequence
}
