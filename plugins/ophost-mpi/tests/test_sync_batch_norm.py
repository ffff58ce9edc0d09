def test_unequal_and_empty_batches_give_the_results_of_the_whole(on_ranks):
    code = """
        def results(data, head, head_of_statistics):
            rows = [[2, 3, 4], [1, 0, -1], [0, 0, 0], [1, 1, 1]]
            inputs = [nd.array(each, dtype="float64") for each in (data, *rows)]
            for each in inputs[:3]:
                each.attach_grad()
            with autograd.record():
                outputs = nd.contrib.SyncBatchNorm(
                    *inputs, key="norm", fix_gamma=False, output_mean_var=True
                )
            heads = head, *np.full((2, 3), head_of_statistics)
            autograd.backward(outputs, [nd.array(each, dtype="float64") for each in heads])
            return [x.asnumpy() for x in (*outputs, *inputs[3:], *(x.grad for x in inputs[:3]))]

        data, head = np.random.default_rng(0).normal(size=(2, 7, 3, 5))
        data += 1e6
        for cuts in ([0, 2, 7, 7], [0, 0, 6, 7], [0, 0, 0, 0]):
            own, everything = slice(cuts[rank], cuts[rank + 1]), slice(cuts[-1])
            with collective.alone():
                whole = results(data[everything], head[everything], 3.0)
            part = results(data[own], head[own], 1.0)
            whole[0], whole[5] = whole[0][own], whole[5][own]
            part[6:] = map(collective.all_reduce, part[6:])
            for found, expected in zip(part, whole):
                np.testing.assert_allclose(found, expected, rtol=1e-7, atol=1e-8)

        if rank == 0:  # inference sends nothing
            vectors = nd.ones(3), nd.zeros(3), nd.zeros(3), nd.ones(3)
            out = nd.contrib.SyncBatchNorm(nd.ones((2, 3)), *vectors, eps=0, key="norm")
            assert (out.asnumpy() == 1).all()
    """
    on_ranks(code, ranks=3)
