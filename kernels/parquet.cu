// The module that decompresses and decodes Parquet's pages. One block takes one page.
//
// A page's bytes are a stranger's. Every length and index in them is checked before it is used, and
// every loop consumes bytes or values. A kernel that refuses a page raises the fault word, and the
// kernels after it then do nothing.

#include "page_text.cuh"
#include "page_unpacking.cuh"
#include "page_values.cuh"
#include "snappy.cuh"
