// Passes of one threadgroup over a row of logits. All its threads call each, and all get the same answer.

inline bool uses_top_k(float top_k, int width) {
  return top_k > 0.0f && top_k < float(width);
}

inline float mass_of(float logit, float peak, float temperature) {
  return metal::precise::exp((logit - peak) / temperature);
}

inline Scored with_noise(float logit, int token, float temperature, uint key) {
  return scored(logit + temperature * gumbel(key, token), token);
}

// One thread's view of the row.
struct LogitRow {
  const device float* logits;
  int width;
  int simd;
  int lane;
  float peaks[PEAKS_PER_THREAD];  // of the slices that it holds
  threadgroup ushort* visits;  // its simdgroup's list of slices to read
  threadgroup float* exchange;  // [2, SIMDS, 3]
  int exchanges;
};

struct Stats {
  float sum;
  float lowest;
  float highest;
};

inline Stats make_stats(float sum, float lowest, float highest) {
  Stats made;
  made.sum = sum;
  made.lowest = lowest;
  made.highest = highest;
  return made;
}

// Exchanges use two buffers in turn, so one barrier each is enough.
inline Stats reduce_threads(thread LogitRow& row, Stats own) {
  threadgroup float* posted = row.exchange + row.exchanges % 2 * SIMDS * 3;
  row.exchanges++;
  own = make_stats(simd_sum(own.sum), simd_min(own.lowest), simd_max(own.highest));
  if (row.lane == 0) {
    posted[row.simd * 3] = own.sum;
    posted[row.simd * 3 + 1] = own.lowest;
    posted[row.simd * 3 + 2] = own.highest;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  Stats whole = make_stats(0.0f, INFINITY, -INFINITY);
  UNROLL for (int s = 0; s < SIMDS; s++) {
    whole.sum += posted[s * 3];
    whole.lowest = metal::min(whole.lowest, posted[s * 3 + 1]);
    whole.highest = metal::max(whole.highest, posted[s * 3 + 2]);
  }
  return whole;
}

// Token ids are exact as floats.
inline Scored best_of_threads(thread LogitRow& row, Scored own) {
  const float best = reduce_threads(row, make_stats(0.0f, 0.0f, own.score)).highest;
  const float token = own.score == best ? float(own.index) : float(row.width - 1);
  return scored(best, int(reduce_threads(row, make_stats(0.0f, token, 0.0f)).lowest));
}

// Lists this simdgroup's slices that reach `least`, and counts them. The barrier that ends each pass keeps
// the next one from overwriting a list in use.
inline int list_slices(thread LogitRow& row, float least) {
  least = metal::max(least, -FLT_MAX);
  int count = 0;
  UNROLL for (int i = 0; i < PEAKS_PER_THREAD; i++) {
    count += row.peaks[i] >= least ? 1 : 0;
  }
  int at = simd_prefix_exclusive_sum(count);
  UNROLL for (int i = 0; i < PEAKS_PER_THREAD; i++) {
    if (row.peaks[i] >= least) {
      row.visits[at++] = ushort(held_slice(i, row.simd, row.lane));
    }
  }
  simdgroup_barrier(mem_flags::mem_threadgroup);
  return simd_sum(count);
}

inline int visited_token(const thread LogitRow& row, int visit, int i) {
  return int(row.visits[visit]) * SLICE + i * LANES + row.lane;
}

// How many logits reach the pivot, the lowest that does, and the highest that does not.
inline Stats count_from(thread LogitRow& row, float pivot) {
  Stats own = make_stats(0.0f, INFINITY, -INFINITY);
  UNROLL for (int i = 0; i < PEAKS_PER_THREAD; i++) {
    own.highest = metal::max(own.highest, row.peaks[i] < pivot ? row.peaks[i] : -INFINITY);
  }
  const int listed = list_slices(row, pivot);
  for (int visit = 0; visit < listed; visit++) {
    UNROLL for (int i = 0; i < PER_LANE; i++) {
      const float logit = logit_at(row.logits, visited_token(row, visit, i), row.width);
      if (logit >= pivot) {
        own.sum += 1.0f;
        own.lowest = metal::min(own.lowest, logit);
      } else {
        own.highest = metal::max(own.highest, logit);
      }
    }
  }
  return reduce_threads(row, own);
}

// The k-th highest logit, given the highest of this thread's peaks and of all.
inline float kth_highest(thread LogitRow& row, float k, float own_peak, float peak) {
  // If each simdgroup has k / SIMDS peaks at or above some value, the answer is not below it.
  float low = -INFINITY;
  if (k <= float(SIMDS * LANES)) {
    low = INFINITY;
    for (int taken = 0; float(taken) < k; taken += SIMDS) {
      low = simd_max(own_peak < low ? own_peak : -INFINITY);
    }
    low = reduce_threads(row, make_stats(0.0f, low, 0.0f)).lowest;
  }
  low = metal::max(low, -FLT_MAX);

  // Bisect. Each bound moves onto a logit that exists, so a few passes are enough, with or without ties.
  float high = peak;
  while (low < high) {
    const float middle = 0.5f * low + 0.5f * high;
    const Stats found = count_from(row, middle > low && middle < high ? middle : high);
    if (found.sum == k) {
      return found.lowest;
    }
    if (found.sum > k) {
      low = found.lowest;
    } else {
      high = found.highest;
    }
  }
  return high;
}

// The mass of the logits above `least`, or from it on.
inline float mass_over(thread LogitRow& row, float least, bool inclusive, float peak, float temperature) {
  float mass = 0.0f;
  const int listed = list_slices(row, least);
  for (int visit = 0; visit < listed; visit++) {
    UNROLL for (int i = 0; i < PER_LANE; i++) {
      const float logit = logit_at(row.logits, visited_token(row, visit, i), row.width);
      if (logit > least || (inclusive && logit == least)) {
        mass += mass_of(logit, peak, temperature);
      }
    }
  }
  return reduce_threads(row, make_stats(mass, 0.0f, 0.0f)).sum;
}

// The best noisy score among the same logits. With none, it is -inf, for token 0.
inline Scored best_over(thread LogitRow& row, float least, bool inclusive, float temperature, uint key) {
  Scored best = scored(-INFINITY, 0);
  const int listed = list_slices(row, least);
  for (int visit = 0; visit < listed; visit++) {
    UNROLL for (int i = 0; i < PER_LANE; i++) {
      const int token = visited_token(row, visit, i);
      const float logit = logit_at(row.logits, token, row.width);
      if (logit > least || (inclusive && logit == least)) {
        best = better(best, with_noise(logit, token, temperature, key));
      }
    }
  }
  return best_of_threads(row, best);
}
