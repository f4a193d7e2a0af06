import ca.pfv.spmf.gui.CommandProcessor;

/** ALGORITHM INPUT OUTPUT THRESHOLD: prints the seconds of the fastest of up to five runs in one JVM. */
public class WarmSpmf {
    public static void main(String[] arguments) throws Exception {
        double bestSeconds = Double.MAX_VALUE, totalSeconds = 0;
        for (int run = 0; run < 5 && totalSeconds < 10; run++) {
            long start = System.nanoTime();
            CommandProcessor.runAlgorithm(arguments[0], arguments[1], arguments[2], new String[] {arguments[3]});
            double seconds = (System.nanoTime() - start) / 1e9;
            bestSeconds = Math.min(bestSeconds, seconds);
            totalSeconds += seconds;
        }
        System.out.println(bestSeconds);
    }
}
