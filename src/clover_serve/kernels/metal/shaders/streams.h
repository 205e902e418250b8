// The streams of one launch have their rows end to end. `offsets` holds the first row of each, and then their number.
// A kernel with buffers for each stream picks its own with OWN(name), which the launcher defines.

// `Offsets` is a pointer whose address space depends on the array's size.
template <typename Offsets>
inline int stream_of(Offsets offsets, int row) {
  int stream = 0;
  while (row >= offsets[stream + 1]) {
    stream++;
  }
  return stream;
}
