import static java.nio.charset.StandardCharsets.UTF_8;

import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.BufferedReader;
import java.io.ByteArrayInputStream;
import java.io.ByteArrayOutputStream;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.lang.reflect.InvocationTargetException;
import java.util.ArrayList;
import java.util.List;
import org.apache.kafka.common.utils.internals.Exit;

/** Runs Kafka's command-line tools in one JVM: a call on each line of stdin, its outcome on a line of stdout. */
public class Tools {
    public record Call(String tool, String[] arguments, String stdin) {}

    public record Outcome(int status, String stdout, String stderr) {}

    static final ByteArrayOutputStream stdout = new ByteArrayOutputStream();
    static final ByteArrayOutputStream stderr = new ByteArrayOutputStream();
    static final List<Runnable> shutdownHooks = new ArrayList<>();
    static Integer status;

    public static void main(String[] none) throws Exception {
        var calls = new BufferedReader(new InputStreamReader(System.in, UTF_8));
        var outcomes = System.out;
        var json = new ObjectMapper();
        System.setOut(new PrintStream(stdout, true, UTF_8));
        System.setErr(new PrintStream(stderr, true, UTF_8));
        Exit.setShutdownHookAdder((name, hook) -> shutdownHooks.add(hook));
        Exit.setExitProcedure((code, message) -> {
            if (status == null) { // the tool goes on, and may exit again
                status = code;
            }
        });
        for (String line; (line = calls.readLine()) != null; ) {
            outcomes.println(json.writeValueAsString(run(json.readValue(line, Call.class))));
        }
    }

    static Outcome run(Call call) throws ReflectiveOperationException {
        stdout.reset();
        stderr.reset();
        status = null;
        System.setIn(new ByteArrayInputStream(call.stdin().getBytes(UTF_8)));
        try {
            Class.forName(call.tool()).getMethod("main", String[].class).invoke(null, (Object) call.arguments());
        } catch (InvocationTargetException thrown) {
            thrown.getCause().printStackTrace();
            status = 1;
        }
        shutdownHooks.forEach(Runnable::run); // the console producer flushes in one
        shutdownHooks.clear();
        return new Outcome(status == null ? 0 : status, stdout.toString(UTF_8), stderr.toString(UTF_8));
    }
}
