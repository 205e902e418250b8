// Squares one matrix, with the least that a GPU can be asked to do on simdgroup matrices.
simdgroup_matrix<float, SIDE, SIDE> factor;
simdgroup_matrix<float, SIDE, SIDE> product = make_filled_simdgroup_matrix<float, SIDE, SIDE>(0.0f);
simdgroup_load(factor, x, SIDE);
simdgroup_multiply_accumulate(product, factor, factor, product);
simdgroup_store(product, square, SIDE);
