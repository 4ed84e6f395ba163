_target_: replicas.AllReduce
