import pytest

NETWORK = """
    from ophost.training import rank_sync
    rank_sync.BUCKET_BYTES = 100  # so that this small network fills several

    def network():
        net = sym.FullyConnected(sym.Variable("data"), num_hidden=6, name="first")
        net = sym.contrib.SyncBatchNorm(net, key="norm", fix_gamma=False, name="norm")
        net = sym.FullyConnected(sym.tanh(net), num_hidden=3, name="last")
        return sym.SoftmaxOutput(net, name="softmax")

    rng = np.random.default_rng(0)
    data, labels = rng.normal(size=(10, 10, 4)), rng.integers(3, size=(10, 10))

    def batches(rows):
        pairs = ((data[step, own], labels[step, own]) for step, own in enumerate(rows))
        return [mx.io.DataBatch([nd.array(x)], [nd.array(y)]) for x, y in pairs]

    def fitted(source, store, seed, module=None, **options):
        module = module or mx.mod.Module(network())
        mx.random.seed(seed)
        np.random.seed(seed)
        module.fit(
            source, kvstore=store, num_epoch=2, initializer=mx.init.Xavier(),
            optimizer_params={"learning_rate": 0.1, "momentum": 0.9}, **options,
        )
        return module

    def assert_same(found, expected):
        for ours, theirs in zip(found, expected):
            for name in theirs:
                np.testing.assert_allclose(ours[name].asnumpy(), theirs[name].asnumpy(), atol=1e-5)
"""


@pytest.mark.parametrize("ranks", [2, 4])
def test_ranks_reach_the_weights_of_one_process_in_20_steps(on_ranks, ranks):
    code = """
    with collective.alone():
        whole = fitted(batches([slice(10)] * 10), "local", 0)
    own = batches([slice(rank, 10, ranks)] * 10)  # unequal on 4 ranks
    assert_same(fitted(own, "dist_sync", seed=rank).get_params(), whole.get_params())
    """
    on_ranks(NETWORK + code, ranks=ranks)


def test_a_rank_that_runs_out_of_batches_adds_nothing(on_ranks):
    code = """
    with collective.alone():
        whole = fitted(batches([slice(10)] * 3 + [slice(5, 10)] * 2), "local", 0)
    own = batches([slice(5, 10)] * 5 if rank else [slice(5)] * 3)
    module = fitted(own, kv, seed=rank, eval_data=own if rank else None)
    assert_same(module.get_params(), whole.get_params())
    """
    on_ranks(NETWORK + code)


def test_accumulated_gradients_are_summed_once(on_ranks):
    code = """
    def stepped(rows, store):
        module = mx.mod.Module(network())
        size = len(range(10)[rows])
        module.bind([("data", (size, 4))], [("softmax_label", (size,))], grad_req="add")
        mx.random.seed(0)
        np.random.seed(0)
        module.init_params(mx.init.Xavier())
        module.init_optimizer(store, optimizer_params={"learning_rate": 1})
        for batch in batches([rows] * 2):
            module.forward_backward(batch)
        module.update()
        return module.get_params()

    with collective.alone():
        whole = stepped(slice(10), "local")
    assert_same(stepped(slice(rank, 10, 2), kv), whole)
    """
    on_ranks(NETWORK + code)


def test_a_checkpoint_is_written_once_and_all_can_load_it(on_ranks):
    code = """
    written, save = [], mx.callback.save_checkpoint
    mx.callback.save_checkpoint = lambda *given: (written.append(given[0]), save(*given))
    callbacks = [mx.callback.do_checkpoint(prefix, 2) for prefix in ("shared", f"own{rank}")]
    module = fitted(batches([slice(rank, 10, 2)] * 2), kv, rank, epoch_end_callback=callbacks)
    assert written == [["shared", "own0"], ["own1"]][rank]
    assert_same(mx.model.load_checkpoint("shared", 2)[1:], module.get_params())
    """
    on_ranks(NETWORK + code)


def test_gradients_are_summed_while_backward_runs(on_ranks):
    code = """
    class Waiting(mx.CustomOp):
        def forward(self, is_train, req, in_data, out_data, aux):
            self.assign(out_data[0], req[0], in_data[0])

        def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
            seen.append(module._exec_group.execs[0].grad_dict["last_weight"].asnumpy())
            self.assign(in_grad[0], req[0], out_grad[0])

    @mx.register("waiting")
    class WaitingProp(mx.CustomOpProp):
        def create_operator(self, ctx, shapes, dtypes):
            return Waiting()

    seen, net = [], sym.Custom(sym.Variable("data"), op_type="waiting")
    net = sym.FullyConnected(net, num_hidden=30, no_bias=True, name="last")
    module = mx.mod.Module(sym.MakeLoss(net), label_names=None)
    module.bind([("data", (1, 1))], inputs_need_grad=True)
    module.init_params()
    module.init_optimizer(kv)
    module.forward_backward(mx.io.DataBatch([nd.array([[rank + 1]])]))
    assert (seen[0] == 3).all()
    """
    on_ranks(NETWORK + code)


def test_row_sparse_gradients_are_summed(on_ranks):
    on_ranks("""
        net = sym.Embedding(
            sym.Variable("data"), input_dim=5, output_dim=1, sparse_grad=True, name="table"
        )
        module = mx.mod.Module(sym.MakeLoss(net), label_names=None)
        own = [mx.io.DataBatch([nd.array([rank, 3])])] * (rank + 1)
        module.fit(
            own, eval_metric="loss", kvstore=kv, num_epoch=1, initializer=mx.init.Zero(),
            optimizer_params={"learning_rate": 4},
        )
        assert module._exec_group.execs[0].grad_dict["table_weight"].stype == "row_sparse"
        table = module.get_params()[0]["table_weight"]
        assert table.asnumpy().ravel().tolist() == [-1, -2, 0, -3, 0]
    """)


def test_networks_that_differ_are_an_error(on_ranks):
    code = """
        net = sym.FullyConnected(sym.Variable("data"), num_hidden=2 + rank, name="fc")
        module = mx.mod.Module(sym.SoftmaxOutput(net, name="softmax"))
        module.fit(mx.io.NDArrayIter(np.ones((2, 4)), np.zeros(2)), kvstore=kv, num_epoch=1)
    """
    assert "'fc_weight' as float32 (3, 4)" in on_ranks(code, fails=True)
