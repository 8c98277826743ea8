// The scores that a search chose, as backward reads them: by row, or sorted by column.
#pragma once

#include <cstdint>

namespace fused::search {

// The upstream gradients (`weights`) and the columns of the chosen scores, both [rows of a, k].
struct Chosen {
  const float* weights;
  const int64_t* columns;
  int64_t k;
};

struct alignas(8) Term {
  int row;
  float weight;
};

// The chosen scores, sorted by column: column j has the terms from begins[j] up to ends[j].
struct ByColumns {
  Term* terms;
  int *begins, *ends;
};

}  // namespace fused::search
